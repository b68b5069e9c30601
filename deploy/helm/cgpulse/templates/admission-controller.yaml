{{- /* The features share one account, and a request must pass every policy. So each of these admits what any feature needs. */}}
{{- if include "cgpulse.features" . }}
{{- $part := dict "root" . "switch" "controller" "component" "controller" "isOptional" true }}
{{- $active := include "cgpulse.activeSwitches" . | splitList " " }}
{{- /* Whoever may patch a webhook could otherwise point it at every Secret of the cluster. */}}
{{- include "cgpulse.policy" (merge (dict "name" "own-webhooks") $part) }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [admissionregistration.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [mutatingwebhookconfigurations]}
  {{- include "cgpulse.byController" . | nindent 2 }}
  validations:
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        size(object.webhooks) == size(oldObject.webhooks) &&
        object.webhooks.all(new, oldObject.webhooks.exists(old,
        {{- range list "rules" "namespaceSelector" "objectSelector" "matchPolicy" "failurePolicy" "timeoutSeconds" "sideEffects" "reinvocationPolicy" "admissionReviewVersions" "clientConfig.?url" "clientConfig.?service.?namespace" "clientConfig.?service.?name" "clientConfig.?service.?port" }}
        new.?{{ . }} == old.?{{ . }} &&
        {{- end }}
        {{- /* Conditions are joined by "and", so this one can only narrow what the chart gave. */}}
        new.?matchConditions.orValue([]).filter(each, each.name != 'has-autoscalers') ==
        old.?matchConditions.orValue([]).filter(each, each.name != 'has-autoscalers') &&
        new.name == old.name))
      reason: Forbidden
      message: The controller may change only the caBundle and the path of its webhooks, and narrow them.
---
{{ include "cgpulse.policy" (merge (dict "name" "controller-events") $part) }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
  {{- include "cgpulse.byController" . | nindent 2 }}
  validations:
    - expression: >-
        dyn(object).?source.?component.orValue('') == 'cgpulse' &&
        dyn(object).?involvedObject.?kind.orValue('') in ['Pod', 'Node', 'ConfigMap', 'EffectiveVerticalPodAutoscaler']
      reason: Forbidden
      message: The controller may record events only in its own name, about a pod, node, ConfigMap or autoscaler.
{{- if or (has "sharing" $active) (has "rightsizing" $active) }}
---
{{ include "cgpulse.policy" (merge (dict "name" "resizes") $part) }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/resize]}
  {{- include "cgpulse.byController" . | nindent 2 }}
  variables:
    {{- range $name, $pod := dict "new" "object" "old" "oldObject" }}
    - name: {{ $name }}
      expression: dyn({{ $pod }}.spec.containers + {{ $pod }}.spec.?initContainers.orValue([]))
    {{- end }}
  validations:
    - expression: >-
        {{- if has "sharing" $active }}
        request.namespace == {{ toJson .Values.sharing.namespace }} &&
        [{{ toJson .Values.sharing.labels }}].all(group, group.all(key, oldObject.metadata.?labels[?key] == group[?key])) ||
        {{- end }}
        {{ has "rightsizing" $active }} && oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false))
      reason: Forbidden
      message: The controller may resize only members of the sharing group and, for right-sizing, pods that have a controller.
    - expression: >-
        !(request.namespace in {{ include "cgpulse.systemNamespaces" . }}) ||
        namespaceObject.metadata.?labels[?'cgpulse.io/resize'].orValue('') == 'true'
      reason: Forbidden
      messageExpression: >-
        'The controller may not resize pods here. To allow it: kubectl label --overwrite namespace ' + request.namespace + ' cgpulse.io/resize=true'
    # A restart would pass by the pod's disruption budget. The API server itself keeps all but CPU and memory as they are.
    - expression: >-
        {{- include "cgpulse.changesOnly" (list "spec" "containers" "initContainers") | nindent 8 }} &&
        variables.new.all(new, variables.old.exists(old, old.name == new.name && old.?resizePolicy == new.?resizePolicy &&
          old.?resizePolicy.orValue([]).all(rule, rule.restartPolicy != 'RestartContainer' ||
            ['requests', 'limits'].all(part, new.?resources[?part][?rule.resourceName] == old.?resources[?part][?rule.resourceName]))))
      reason: Forbidden
      message: The controller may change only a container's CPU and memory, and only where that restarts nothing.
{{- end }}
{{- end }}
