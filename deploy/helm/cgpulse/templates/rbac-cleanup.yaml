{{- /*
The hooks' rights come from the revision in which a switch is active, and go with it. Their service account exists only
while one runs. Each role stands alone, since the hook deletes them one by one.
*/}}
{{- if .Values.cleanup.hooks }}
{{- $policies := dict "colocation" (list "own-node" "evictions" "own-borrowers" "own-events" "own-predictions" "borrowers" "guard-colocation" "warn-colocation") }}
{{- $roles := dict "colocation" (list "lender") }}
{{- range $switch := include "cgpulse.activeSwitches" . | splitList " " | compact }}
{{- $name := print (include "cgpulse.clusterName" $) ":cleanup-" $switch }}
{{- $metadata := include "cgpulse.partMetadata" (dict "root" $ "switch" $switch "component" "cleanup") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list]
  {{- if eq $switch "colocation" }}
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
  {{- end }}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings, clusterroles]
    verbs: [list]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicybindings, validatingadmissionpolicies, mutatingwebhookconfigurations]
    verbs: [list]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings]
    resourceNames: [{{ quote $name }}]
    verbs: [patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings, clusterroles]
    resourceNames:
      - {{ $name }}
      {{- range get $roles $switch | default list }}
      - {{ include "cgpulse.clusterName" $ }}:{{ . }}
      {{- end }}
    verbs: [delete]
  {{- with get $policies $switch }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicybindings, validatingadmissionpolicies]
    resourceNames:
      {{- range . }}
      - {{ include "cgpulse.policyName" (dict "root" $ "name" .) }}
      {{- end }}
    verbs: [patch, delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "cgpulse.hookName" $ }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
