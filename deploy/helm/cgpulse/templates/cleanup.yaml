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
{{- /* It lasts as long as the account. Were it a part of a switch, the hook would have the right to remove it. */}}
{{- $policy := include "cgpulse.policyName" (dict "root" . "name" "cleanup") }}
{{- $metadata := dict "name" $policy "labels" $labels "annotations" (merge (dict "helm.sh/hook" $events) $annotations) }}
{{- $written := list "cgpulse.io/lending" "cgpulse.io/amplified-allocatable" }}
{{- range list "resource-amplification-ratio" "cpu-normalization-ratio" "cpu-basic-info" "raw-allocatable" }}
  {{- $written = append $written (print "node.koordinator.sh/" .) }}
{{- end }}
{{- $lent := list }}
{{- range include "cgpulse.profiles" . | fromYaml }}{{ $lent = concat $lent (list .cpu .memory) }}{{ end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ toJson $metadata }}
spec: {policyName: {{ $policy }}, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{ toJson $metadata }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: by-the-hook
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  validations:
    - expression: >-
        {{- include "cgpulse.changesOnly" (list "metadata" "managedFields" "annotations") | nindent 8 }} &&
        {{- include "cgpulse.changesOnly" (prepend $written "metadata.?annotations") | nindent 8 }} &&
        {{- include "cgpulse.changesOnly" (list "status" "capacity" "allocatable") | nindent 8 }} &&
        {{- include "cgpulse.changesOnly" (prepend $lent "status.?capacity") | nindent 8 }} &&
        {{- include "cgpulse.changesOnly" (concat (list "status.?allocatable" "cpu" "memory") $lent) | nindent 8 }} &&
        object.?spec == oldObject.?spec
      reason: Forbidden
      message: The cleanup hook may change only the annotations and resources that cgpulse sets on a node.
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
