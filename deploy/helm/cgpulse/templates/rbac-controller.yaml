{{- /* What the controller needs for any feature. Each feature's own rights are in controller-FEATURE.yaml. */}}
{{- with $features := include "cgpulse.features" . | splitList " " | compact }}
{{- $name := include "cgpulse.controllerName" $ }}
{{- $role := print (include "cgpulse.clusterName" $) ":controller" }}
{{- $labels := include "cgpulse.controllerPartLabels" $ }}
{{- $webhooks := list }}
{{- $writes := false }}
{{- range $features }}
  {{- $webhooks = append $webhooks (include "cgpulse.webhookName" (dict "root" $ "switch" .)) }}
  {{- $writes = or $writes (eq (get $.Values .).mode "active") }}
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cgpulse.controllerMetadata" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "cgpulse.controllerMetadata" $ | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [get, list, watch, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
  # RBAC cannot limit a creation by name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "cgpulse.controllerMetadata" $ | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
{{ include "cgpulse.controllerSubjects" $ }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{ $labels }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: {{ toJson $webhooks }}
    verbs: [get, list, watch, patch]
  {{- if not $.Values.access.tokenSecret }}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  {{- end }}
  {{- if $writes }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{ $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
{{ include "cgpulse.controllerSubjects" $ }}
{{- end }}
