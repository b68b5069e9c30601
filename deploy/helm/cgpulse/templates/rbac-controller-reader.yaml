{{- /* How the controller finds the agents and is admitted by them, for sharing and for right-sizing. */}}
{{- if or (ne .Values.sharing.mode "disabled") (ne .Values.rightsizing.mode "disabled") }}
{{- $name := print (include "cgpulse.controllerName" .) "-reader" }}
{{- $role := print (include "cgpulse.clusterName" .) ":controller-reader" }}
{{- $labels := include "cgpulse.controllerLabels" . | fromYaml }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels | toJson -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ $metadata }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- if not .Values.access.tokenSecret }}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [{{ $name }}], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
{{ include "cgpulse.controllerSubjects" . }}
{{- if not .Values.access.tokenSecret }}
---
# No pod runs as it. Agents are shown its tokens, never the controller's own.
apiVersion: v1
kind: ServiceAccount
metadata: {{ $metadata }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{ dict "name" $role "labels" (include "cgpulse.controllerPartLabels" . | fromJson) | toJson }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ include "cgpulse.clusterName" . }}:reader"}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- end }}
