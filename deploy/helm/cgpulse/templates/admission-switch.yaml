{{- /* Where no hook has run, keeps the agents and their rights until `cgpulse cleanup` has, which removes this. */}}
{{- range $switch := include "cgpulse.guardedSwitches" . | splitList " " | compact }}
{{- $label := print "needed-by.cgpulse.io/" $switch }}
{{- $guard := dict "root" $ "switch" $switch "component" "guard" "name" (print "guard-" $switch) }}
{{- $warning := dict "policyName" (include "cgpulse.policyName" $guard) "validationActions" (list "Warn") }}
---
{{- /* `helm uninstall` shows warnings, but not why a deletion failed. */}}
{{ include "cgpulse.policyBinding" (merge (dict "name" (print "warn-" $switch) "binding" $warning) $guard) }}
---
{{ include "cgpulse.policy" $guard }}
  matchConstraints:
    objectSelector:
      matchLabels:
        app.kubernetes.io/instance: {{ $.Release.Name | quote }}
        {{ $label }}: {{ $.Release.Namespace | quote }}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE, DELETE], resources: [configmaps, serviceaccounts]}
      - {apiGroups: [apps], apiVersions: [v1], operations: [UPDATE, DELETE], resources: [daemonsets]}
      - {apiGroups: [rbac.authorization.k8s.io], apiVersions: [v1], operations: [UPDATE, DELETE], resources: [clusterroles, clusterrolebindings]}
  validations:
    # A namespace can always be deleted.
    - expression: >-
        request.operation == 'UPDATE'
          ? object.metadata.?labels[?'{{ $label }}'].hasValue()
          : namespaceObject != null && has(namespaceObject.metadata.deletionTimestamp)
      reason: Forbidden
      message: >-
        {{ title $switch }} is active, and this would strand what it has put on the nodes.
        Run `cgpulse cleanup --release {{ $.Release.Namespace }}/{{ $.Release.Name }} --only {{ $switch }}`, then try again.
{{- end }}
