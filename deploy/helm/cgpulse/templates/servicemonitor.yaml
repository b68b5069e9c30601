{{- $monitor := .Values.serviceMonitor }}
{{- $cadvisor := "(container|machine|cadvisor)_.+" }}
{{- if or $monitor.enabled $monitor.replaceCadvisor }}
{{- if not .Values.access.tokenSecret }}
# Every node gets to see the token of a scrape, so it is not Prometheus' own. Kubernetes fills this in.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ include "cgpulse.name" . }}-scrape-token
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cgpulse.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: {{ include "cgpulse.name" . }}-viewer
---
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "cgpulse.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- mergeOverwrite (include "cgpulse.labels" . | fromYaml) $monitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "cgpulse.selector" . | nindent 6 }}
  endpoints:
    {{- include "cgpulse.scrapeEndpoint" . | nindent 4 }}
      relabelings:
        # The agent's own pod must not lend its names to series that have none, such as the node's.
        - {action: labeldrop, regex: namespace|pod|container|service|endpoint}
        - {action: replace, targetLabel: job, replacement: cgpulse}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # A pod's address would start new series at every upgrade.
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        {{- with $monitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      metricRelabelings:
        {{- if $monitor.replaceCadvisor }}
        - {action: replace, sourceLabels: [__name__], regex: {{ quote $cadvisor }}, targetLabel: job, replacement: kubelet}
        - {action: replace, sourceLabels: [__name__], regex: {{ quote $cadvisor }}, targetLabel: metrics_path, replacement: /metrics/cadvisor}
        {{- else }}
        # The kubelet already gives the rest, and a second copy would double every sum.
        - {action: keep, sourceLabels: [__name__], regex: cgpulse_.+}
        {{- end }}
        {{- with $monitor.metricRelabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
