{{- $classes := list }}
{{- range list .Values.priorityClassName (ternary "" .Values.controller.priorityClassName (empty (include "cgpulse.features" .))) | uniq }}
  {{- if hasPrefix "system-" . }}{{ $classes = append $classes . }}{{ end }}
{{- end }}
{{- if and $classes (ne .Release.Namespace "kube-system") -}}
# Some clusters admit this priority class outside kube-system only where a quota covers it.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "cgpulse.metadata" . | nindent 2 }}
spec:
  hard:
    pods: 100k
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson $classes }}}
{{- end }}
