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

{{/* No webhook sees their pods. */}}
{{- define "cgpulse.systemNamespaces" -}}
{{ list "kube-system" .Release.Namespace | uniq | toJson }}
{{- end }}

{{- define "cgpulse.controllerUser" -}}
system:serviceaccount:{{ .Release.Namespace }}:{{ include "cgpulse.controllerName" . }}
{{- end }}

{{- define "cgpulse.byController" -}}
matchConditions:
  - name: by-the-controller
    expression: request.userInfo.username == '{{ include "cgpulse.controllerUser" . }}'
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
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ include "cgpulse.systemNamespaces" .root }}}
        {{- with .namespace }}
        - {key: kubernetes.io/metadata.name, operator: In, values: [{{ quote . }}]}
        {{- end }}
{{- end }}
