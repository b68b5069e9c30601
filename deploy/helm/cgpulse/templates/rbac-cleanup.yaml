{{- /*
The hooks' rights come from the revision in which a switch is active, and go with it. Their service account exists only
while one runs. Each role stands alone, since the hook deletes them one by one.
*/}}
{{- if .Values.cleanup.hooks }}
{{- $controller := include "cgpulse.controllerName" . }}
{{- $policies := dict
  "colocation" (list "own-node" "evictions" "own-borrowers" "own-events" "own-predictions" "borrowers" "guard-colocation" "warn-colocation")
  "amplification" (list "own-cpu-info" "own-conflict-events" "node-ratios" "guard-amplification" "warn-amplification") }}
{{- range $switch := include "cgpulse.activeSwitches" . | splitList " " | compact }}
{{- $isColocation := eq $switch "colocation" }}
{{- $roles := ternary (list "lender") (list $switch "controller" "controller-reader") $isColocation }}
{{- if eq $switch "amplification" }}{{ $roles = append $roles "cpu-info" }}{{ end }}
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
  {{- if $isColocation }}
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
  {{- else if eq $switch "amplification" }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- else if eq $switch "rightsizing" }}
  - {apiGroups: [autoscaling.crane.io], resources: [effectiveverticalpodautoscalers], verbs: [list]}
  {{- end }}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings, clusterroles, rolebindings, roles]
    verbs: [list]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicybindings, validatingadmissionpolicies, mutatingwebhookconfigurations]
    verbs: [list]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings]
    resourceNames: [{{ quote $name }}]
    verbs: [patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings, clusterroles, rolebindings, roles]
    resourceNames:
      - {{ $name }}
      {{- range $roles }}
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
  {{- if not $isColocation }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicybindings, validatingadmissionpolicies, mutatingwebhookconfigurations]
    resourceNames: [{{ include "cgpulse.webhookName" (dict "root" $ "switch" $switch) }}, own-webhooks.{{ $controller }}.{{ $.Release.Namespace }}]
    verbs: [delete]
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ $controller }}], verbs: [delete]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $controller }}], verbs: [delete]}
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
