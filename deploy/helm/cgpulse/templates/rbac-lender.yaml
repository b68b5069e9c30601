{{- /* Every right to write. The admission policies confine them. */}}
{{- if include "cgpulse.lends" . -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "cgpulse.lender" . }}
  {{- include "cgpulse.lenderMetadata" . | nindent 2 }}
rules:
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "cgpulse.lender" . }}
  {{- include "cgpulse.lenderMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "cgpulse.lender" . | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "cgpulse.name" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
