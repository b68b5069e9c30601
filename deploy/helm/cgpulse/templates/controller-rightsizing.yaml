{{- if ne .Values.rightsizing.mode "disabled" }}
{{- $part := dict "root" . "switch" "rightsizing" }}
{{- $isActive := eq .Values.rightsizing.mode "active" -}}
{{ .Files.Get "files/checkpoint-crd.yaml" }}
---
{{- if .Values.autoscalerCrd.enabled }}
{{ .Files.Get "files/autoscaler-crd.yaml" }}
---
{{- end }}
{{ include "cgpulse.featureRole" $part }}
  - {apiGroups: [autoscaling.crane.io], resources: [effectiveverticalpodautoscalers], verbs: [list, watch]}
  - {apiGroups: [cgpulse.io], resources: [usagecheckpoints], verbs: [list]}
  - {apiGroups: [""], resources: [pods, limitranges, resourcequotas], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets, replicasets], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list, watch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
{{- if $isActive }}
  - {apiGroups: [autoscaling.crane.io], resources: [effectiveverticalpodautoscalers/status], verbs: [patch]}
  - {apiGroups: [cgpulse.io], resources: [usagecheckpoints], verbs: [create, patch]}
  - {apiGroups: [""], resources: [pods/resize], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
{{ include "cgpulse.webhook" $part }}
    # The controller adds has-autoscalers, which names the namespaces that need it.
    matchConditions:
      - name: has-an-owner
        expression: has(object.metadata.ownerReferences)
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
{{- end }}
{{- end }}
