{{- if ne .Values.rightsizing.mode "disabled" }}
{{- $part := dict "root" . "switch" "rightsizing" "component" "controller" "isOptional" true }}
{{- $isActive := eq .Values.rightsizing.mode "active" -}}
{{ .Files.Get "files/checkpoint-crd.yaml" }}
---
{{- if .Values.autoscalerCrd.enabled }}
{{ .Files.Get "files/autoscaler-crd.yaml" }}
---
{{- end }}
{{ include "cgpulse.role" $part }}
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
---
{{ include "cgpulse.policy" (merge (dict "name" "controller-evictions") $part) }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
  {{- include "cgpulse.byController" . | nindent 2 }}
  validations:
    - expression: >-
        !(request.namespace in {{ include "cgpulse.systemNamespaces" . }})
      reason: Forbidden
      message: The controller may not evict in kube-system or its own namespace.
    - expression: {{ include "cgpulse.evictionIsMarked" "cgpulse-controller" | quote }}
      reason: Forbidden
      message: The controller's eviction must have the label app.kubernetes.io/managed-by=cgpulse-controller and the pod's UID.
---
{{ include "cgpulse.evictedPodPolicy" (merge (dict "name" "replaceable-pods" "evictor" "cgpulse-controller") $part) }}
  {{- include "cgpulse.byController" . | nindent 2 }}
  validations:
    - expression: >-
        params.metadata.name != request.name ||
        params.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false) && !(owner.kind in ['Job', 'Node'])) &&
        dyn(object).?deleteOptions.?gracePeriodSeconds == dyn(params).spec.?terminationGracePeriodSeconds
      reason: Forbidden
      message: The controller may evict only pods of a controller other than a Job, and only with their own grace period.
{{- end }}
{{- end }}
