{{- /*
Helm runs the hooks of the revision that it goes to, and on uninstall those of the latest, even a failed one. Values
cannot tell what an earlier revision had on, so every upgrade has the hooks. Where nothing was on they have no rights.
*/}}
{{- $active := include "cgpulse.activeSwitches" . | splitList " " | compact }}
{{- if and .Values.cleanup.hooks (or $active (and .Release.IsUpgrade (include "cgpulse.usesApi" .))) }}
{{- $off := list }}
{{- range include "cgpulse.switches" . | splitList " " }}
  {{- if not (has . $active) }}{{ $off = append $off . }}{{ end }}
{{- end }}
{{- $jobs := list (dict "events" "pre-delete") }}
{{- $events := "pre-delete" }}
{{- if and $off .Release.IsUpgrade }}
  {{- $jobs = append $jobs (dict "events" "pre-upgrade,pre-rollback" "only" $off) }}
  {{- $events = "pre-delete,pre-upgrade,pre-rollback" }}
{{- end }}
{{- $name := include "cgpulse.hookName" . }}
{{- $labels := set (include "cgpulse.labels" . | fromYaml) "app.kubernetes.io/component" "cleanup" }}
{{- $annotations := dict "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
  annotations: {{ merge (dict "helm.sh/hook" $events) $annotations | toJson }}
{{- /* Under one name, so that each removes an earlier one that has failed. */}}
{{- range $jobs }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $labels }}
  annotations: {{ merge (dict "helm.sh/hook" .events "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-failed,hook-succeeded") $annotations | toJson }}
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{ merge (dict) $labels $.Values.podLabels | toJson }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      enableServiceLinks: false
      priorityClassName: {{ $.Values.priorityClassName | quote }}
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: {{ toJson $.Values.cleanup.tolerations }}
      {{- include "cgpulse.pullSecrets" $ | nindent 6 }}
      containers:
        - name: cleanup
          image: {{ include "cgpulse.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - cleanup
            - --as-hook
            - --release={{ $.Release.Namespace }}/{{ $.Release.Name }}
            - --wait={{ $.Values.cleanup.wait }}
            {{- range .only }}
            - --only={{ . }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 25m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            {{- include "cgpulse.unprivileged" $ | nindent 12 }}
{{- end }}
{{- end }}
