apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "cgpulse.metadata" . | nindent 2 }}
    {{- with include "cgpulse.neededLabels" . }}{{ nindent 4 . }}{{ end }}
data:
  config.yaml: |
    {{- include "cgpulse.config" . | nindent 4 }}
