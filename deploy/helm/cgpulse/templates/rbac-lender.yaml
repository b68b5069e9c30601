{{- /* Every right to write. The admission policies confine them. */}}
{{- if include "cgpulse.lends" . }}
{{- $labels := dict "cgpulse.io/profile" .Values.colocation.profile "needed-by.cgpulse.io/colocation" .Release.Namespace -}}
{{ include "cgpulse.role" (dict "root" . "switch" "colocation" "name" "lender" "labels" $labels) }}
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/eviction, events]
    verbs: [create]
  {{- if .Values.colocation.serve_predictions }}
  - apiGroups: [prediction.crane.io]
    resources: [timeseriespredictions/status]
    verbs: [patch]
  {{- end }}
{{- end }}
