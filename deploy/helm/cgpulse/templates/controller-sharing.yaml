{{- if ne .Values.sharing.mode "disabled" }}
{{- $own := .Values.sharing }}
{{- if not (and $own.namespace $own.labels) }}
{{- fail "Sharing needs its group. Set sharing.namespace, and at least one label in sharing.labels." }}
{{- else if has $own.namespace (list "kube-system" .Release.Namespace) }}
{{- fail "The webhooks never see kube-system or the release's namespace. Put the group, and sharing.namespace, in another." }}
{{- end }}
{{- $part := dict "root" . "switch" "sharing" "component" "controller" }}
{{- $name := print (include "cgpulse.clusterName" .) ":sharing" -}}
{{ include "cgpulse.featureRole" $part }}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $own.namespace | quote }}
  {{- include "cgpulse.partMetadata" $part | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods, limitranges], verbs: [list, watch]}
  {{- if eq $own.mode "active" }}
  - {apiGroups: [""], resources: [pods/resize], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $own.namespace | quote }}
  {{- include "cgpulse.partMetadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
{{ include "cgpulse.controllerSubjects" . }}
---
{{ include "cgpulse.webhook" (merge (dict "namespace" $own.namespace "sideEffects" "NoneOnDryRun") $part) }}
    objectSelector:
      matchLabels: {{ toJson $own.labels }}
    # A sidecar that a later webhook adds needs a slot too.
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
{{- end }}
