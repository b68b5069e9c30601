{{- /* What an agent writes for amplification. The admission policies confine it. */}}
{{- if include "cgpulse.amplifies" . }}
{{- $name := print (include "cgpulse.clusterName" .) ":cpu-info" }}
{{- $metadata := include "cgpulse.partMetadata" (dict "root" . "switch" "amplification") -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  {{- $metadata | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "cgpulse.name" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
