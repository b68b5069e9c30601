{{- if include "cgpulse.features" . }}
{{- $name := include "cgpulse.controllerName" . }}
{{- $own := .Values.controller }}
{{- $selector := include "cgpulse.controllerSelector" . | fromYaml -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "cgpulse.controllerMetadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- include "cgpulse.controllerConfig" . | nindent 4 }}
---
# The controller keeps its webhooks' certificates here. Being given it, it needs no right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  {{- include "cgpulse.controllerMetadata" . | nindent 2 }}
type: Opaque
---
apiVersion: v1
kind: Service
metadata:
  {{- include "cgpulse.controllerMetadata" . | nindent 2 }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: https, port: 9812, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "cgpulse.controllerMetadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "cgpulse.controllerMetadata" . | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  strategy:
    # On the host's network a new pod could wait for ever for an old one's ports.
    rollingUpdate: {{ ternary "{maxUnavailable: 1, maxSurge: 0}" "{maxUnavailable: 0, maxSurge: 1}" $own.hostNetwork }}
  template:
    metadata:
      labels: {{ merge (include "cgpulse.controllerLabels" . | fromYaml) .Values.podLabels | toJson }}
      annotations: {{ merge (dict "checksum/config" (include "cgpulse.controllerConfig" . | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      {{- if $own.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      terminationGracePeriodSeconds: 15
      priorityClassName: {{ $own.priorityClassName | quote }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $own.nodeSelector | toJson }}
      affinity: {{ toJson $own.affinity }}
      tolerations: {{ toJson $own.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toJson $selector }}
          matchLabelKeys: [pod-template-hash]
      {{- with include "cgpulse.pullSecrets" . }}{{ nindent 6 . }}{{ end }}
      containers:
        - name: controller
          image: {{ include "cgpulse.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [controller, --config, /etc/cgpulse/config/config.yaml]
          ports:
            - {name: https, containerPort: 9812}
            - {name: webhook, containerPort: 9813}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            # Reviews go on arriving until the Service has forgotten this pod.
            preStop:
              sleep: {seconds: 5}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson $own.resources }}
          securityContext:
            {{- include "cgpulse.unprivileged" $ | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/cgpulse/config, readOnly: true}
            {{- with include "cgpulse.accessMounts" . | trim }}{{ nindent 12 . }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        {{- with include "cgpulse.accessVolumes" . | trim }}{{ nindent 8 . }}{{ end }}
{{- if or .Values.serviceMonitor.enabled .Values.serviceMonitor.replaceCadvisor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ mergeOverwrite (include "cgpulse.controllerLabels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  endpoints:
    {{- include "cgpulse.scrapeEndpoint" . | nindent 4 }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: cgpulse-controller}
{{- end }}
{{- end }}
