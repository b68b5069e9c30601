{{/* The controller's features that are on, with a space between. */}}
{{- define "cgpulse.features" -}}
{{- $on := list }}
{{- range list "sharing" "rightsizing" "amplification" }}
  {{- if ne (get $.Values .).mode "disabled" }}{{ $on = append $on . }}{{ end }}
{{- end }}
{{- join " " $on }}
{{- end }}

{{- define "cgpulse.controllerName" -}}
{{ include "cgpulse.name" . | trunc 52 | trimSuffix "-" }}-controller
{{- end }}

{{- define "cgpulse.controllerSelector" -}}
{{ set (include "cgpulse.selector" . | fromYaml) "app.kubernetes.io/component" "controller" | toYaml }}
{{- end }}

{{- define "cgpulse.controllerLabels" -}}
{{ set (include "cgpulse.labels" . | fromYaml) "app.kubernetes.io/component" "controller" | toYaml }}
{{- end }}

{{/* For the cluster-wide objects that any feature needs. By these `cgpulse cleanup` removes the controller. */}}
{{- define "cgpulse.controllerPartLabels" -}}
{{- $part := dict "root" . "switch" "controller" "component" "controller" "labels" (dict "cgpulse.io/controller" (include "cgpulse.controllerName" .)) }}
{{- (include "cgpulse.partMetadata" $part | fromYaml).labels | toJson }}
{{- end }}

{{- define "cgpulse.controllerMetadata" -}}
name: {{ include "cgpulse.controllerName" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "cgpulse.controllerLabels" . | nindent 2 }}
{{- end }}

{{- define "cgpulse.controllerSubjects" -}}
subjects:
  - {kind: ServiceAccount, name: {{ include "cgpulse.controllerName" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}

{{- define "cgpulse.controllerConfig" -}}
{{- $own := dict "http" "0.0.0.0:9812" "webhook" "0.0.0.0:9813" "namespace" .Release.Namespace }}
{{- $_ := set $own "name" (include "cgpulse.controllerName" .) }}
{{- $_ := set $own "colocation" (pick .Values.colocation "profile") }}
{{- range include "cgpulse.features" . | splitList " " }}
  {{- $_ := set $own . (get $.Values .) }}
{{- end }}
{{- merge $own (include "cgpulse.accessConfig" . | fromYaml) .Values.controller.settings | toYaml }}
{{- end }}

{{/*
A feature has one template, controller-FEATURE.yaml, made of the next two:

  if ne .Values.sharing.mode "disabled"
    include "cgpulse.featureRole" (dict "root" . "switch" "sharing")
      - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
    ---
    include "cgpulse.webhook" (dict "root" . "switch" "sharing")
        rules: ...

A role for the controller, with its binding. Ends with `rules:`.
*/}}
{{- define "cgpulse.featureRole" -}}
{{- $name := print (include "cgpulse.clusterName" .root) ":" .switch }}
{{- $metadata := include "cgpulse.partMetadata" (dict "root" .root "switch" .switch "component" "controller") -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
{{ include "cgpulse.controllerSubjects" .root }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  {{- $metadata | nindent 2 }}
rules:
{{- end }}

{{/* The same within one namespace, which it also takes. */}}
{{- define "cgpulse.featureRoleIn" -}}
{{- $name := print (include "cgpulse.clusterName" .root) ":" .switch }}
{{- $metadata := include "cgpulse.partMetadata" (dict "root" .root "switch" .switch "component" "controller") -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .namespace | quote }}
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
{{ include "cgpulse.controllerSubjects" .root }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .namespace | quote }}
  {{- $metadata | nindent 2 }}
rules:
{{- end }}

{{/* Takes root and switch. */}}
{{- define "cgpulse.webhookName" -}}
{{ .switch }}.{{ include "cgpulse.controllerName" .root }}.{{ .root.Release.Namespace }}
{{- end }}

{{/*
Takes root and switch, and optionally sideEffects and the one namespace to select. Ends inside the webhook, where
`rules`, `objectSelector` and the like go on, four spaces in. The controller fills in caBundle and the path.
*/}}
{{- define "cgpulse.webhook" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "cgpulse.webhookName" . }}
  {{- include "cgpulse.partMetadata" (dict "root" .root "switch" .switch "component" "controller") | nindent 2 }}
webhooks:
  - name: {{ .switch }}.cgpulse.io
    clientConfig:
      service: {name: {{ include "cgpulse.controllerName" .root }}, namespace: {{ .root.Release.Namespace | quote }}, port: 443}
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    timeoutSeconds: 3
    sideEffects: {{ .sideEffects | default "None" }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ list "kube-system" .root.Release.Namespace | uniq | toJson }}}
        {{- with .namespace }}
        - {key: kubernetes.io/metadata.name, operator: In, values: [{{ quote . }}]}
        {{- end }}
{{- end }}
