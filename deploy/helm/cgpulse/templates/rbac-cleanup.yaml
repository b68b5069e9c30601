{{- /*
The hooks' rights come from the revision in which a switch is active, and go with it. Their service account exists only
while one runs. Each role stands alone, since the hook deletes them one by one.
*/}}
{{- if .Values.cleanup.hooks }}
{{- $controller := include "cgpulse.controllerName" . }}
{{- $withFinalizers := dict
  "colocation" (list "own-node" "evictions" "own-borrowers" "own-events" "borrowers" "guard-colocation" "warn-colocation")
  "amplification" (list "own-cpu-info" "own-conflict-events" "node-ratios" "guard-amplification" "warn-amplification") }}
{{- range $switch := include "cgpulse.activeSwitches" . | splitList " " | compact }}
{{- $isColocation := eq $switch "colocation" }}
{{- $roles := ternary (list "lender") (list $switch "controller" "controller-reader") $isColocation }}
{{- if eq $switch "amplification" }}{{ $roles = append $roles "cpu-info" }}{{ end }}
{{- $optional := ternary (list "own-predictions") (list "own-webhooks" "controller-events" "resizes") $isColocation }}
{{- if eq $switch "rightsizing" }}{{ $optional = concat $optional (list "controller-evictions" "replaceable-pods") }}{{ end }}
{{- $part := dict "root" $ "switch" $switch "component" "cleanup" "name" (print "cleanup-" $switch) }}
{{- $name := print (include "cgpulse.clusterName" $) ":" $part.name }}
---
{{ include "cgpulse.role" $part }}
  {{- if $isColocation }}
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
  {{- else if eq $switch "amplification" }}
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- else if eq $switch "sharing" }}
  # A Role would go with the group's namespace, and the hook would then fail.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- else }}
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
  {{- range $verbs, $policies := dict "delete" $optional "patch, delete" (get $withFinalizers $switch) }}
  {{- with $policies }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicybindings, validatingadmissionpolicies]
    resourceNames:
      {{- range . }}
      - {{ include "cgpulse.policyName" (dict "root" $ "name" .) }}
      {{- end }}
    verbs: [{{ $verbs }}]
  {{- end }}
  {{- end }}
{{- if not $isColocation }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ include "cgpulse.webhookName" $part }}]
    verbs: [delete]
---
{{ include "cgpulse.role" (merge (dict "namespace" $.Release.Namespace) $part) }}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ $controller }}], verbs: [delete]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $controller }}], verbs: [delete]}
{{- end }}
{{- end }}
{{- end }}
