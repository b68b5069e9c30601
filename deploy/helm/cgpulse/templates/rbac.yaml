{{- $name := include "cgpulse.clusterName" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cgpulse.metadata" . | nindent 2 }}
    {{- with include "cgpulse.neededLabels" . }}{{ nindent 4 . }}{{ end }}
{{- if include "cgpulse.usesApi" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:agent
  labels:
    {{- include "cgpulse.labels" . | nindent 4 }}
    {{- with include "cgpulse.neededLabels" . }}{{ nindent 4 . }}{{ end }}
rules:
  {{- if not .Values.access.tokenSecret }}
  # Reviews are questions: the API server stores nothing.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  {{- end }}
  {{- if include "cgpulse.watchesPods" . }}
  # Each agent asks only for its own node and that node's pods.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  {{- end }}
  {{- with .Values.colocation }}
  {{- if and (ne .mode "disabled") (or (eq (toString .forecast) "prediction") .serve_predictions) }}
  - apiGroups: [prediction.crane.io]
    resources: [timeseriespredictions]
    verbs: [list, watch]
  {{- end }}
  {{- end }}
  {{- if not (include "cgpulse.readsHost" .) }}
  - apiGroups: [""]
    resources: [nodes/metrics]
    verbs: [get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}:agent
  labels:
    {{- include "cgpulse.labels" . | nindent 4 }}
    {{- with include "cgpulse.neededLabels" . }}{{ nindent 4 . }}{{ end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $name }}:agent"}
subjects:
  - {kind: ServiceAccount, name: {{ include "cgpulse.name" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- if not .Values.access.tokenSecret }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:reader
  labels:
    {{- include "cgpulse.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes/metrics]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}:reader
  labels:
    {{- include "cgpulse.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $name }}:reader"}
subjects:
  - {kind: ServiceAccount, name: {{ include "cgpulse.name" . }}-viewer, namespace: {{ .Release.Namespace | quote }}}
  {{- range .Values.access.readers }}
  - {kind: ServiceAccount, name: {{ .name | quote }}, namespace: {{ .namespace | quote }}}
  {{- end }}
{{- else if .Values.access.readers }}
{{- fail "access.readers has no effect with access.tokenSecret, which turns Kubernetes tokens off. Set only one." }}
{{- end }}
