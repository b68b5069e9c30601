{{- if ne .Values.sharing.mode "disabled" }}
{{- $own := .Values.sharing }}
{{- if not (and $own.namespace $own.labels) }}
{{- fail "Sharing needs its group. Set sharing.namespace, and at least one label in sharing.labels." }}
{{- else if has $own.namespace (list "kube-system" .Release.Namespace) }}
{{- fail "The webhooks never see kube-system or the release's namespace. Put the group, and sharing.namespace, in another." }}
{{- end }}
{{- $part := dict "root" . "switch" "sharing" "component" "controller" -}}
{{ include "cgpulse.role" $part }}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
{{ include "cgpulse.role" (merge (dict "namespace" $own.namespace) $part) }}
  - {apiGroups: [""], resources: [pods, limitranges], verbs: [list, watch]}
  {{- if eq $own.mode "active" }}
  - {apiGroups: [""], resources: [pods/resize], verbs: [patch]}
  {{- end }}
---
{{ include "cgpulse.webhook" (merge (dict "namespace" $own.namespace "sideEffects" "NoneOnDryRun") $part) }}
    objectSelector:
      matchLabels: {{ toJson $own.labels }}
    # A sidecar that a later webhook adds needs a slot too.
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
{{- end }}
