{{/* A release's name may have dots, and a Service's may not. */}}
{{- define "cgpulse.name" -}}
{{- ternary .Release.Name (print "cgpulse-" .Release.Name) (hasPrefix "cgpulse" .Release.Name) | replace "." "-" -}}
{{- end }}

{{/* Releases of one name in two namespaces must not share a cluster-wide object. */}}
{{- define "cgpulse.clusterName" -}}
{{ include "cgpulse.name" . }}:{{ .Release.Namespace }}
{{- end }}

{{- define "cgpulse.selector" -}}
app.kubernetes.io/name: cgpulse
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: agent
{{- end }}

{{- define "cgpulse.labels" -}}
{{ include "cgpulse.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Ends with the labels, so that a template can add to them. */}}
{{- define "cgpulse.metadata" -}}
name: {{ include "cgpulse.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "cgpulse.labels" . | nindent 2 }}
{{- end }}

{{- define "cgpulse.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{- define "cgpulse.pullSecrets" -}}
{{- with .Values.image.pullSecrets -}}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "cgpulse.unprivileged" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
capabilities:
  drop: [ALL]
{{- end }}

{{/* Empty where samples come from cAdvisor, which needs no access to the host. */}}
{{- define "cgpulse.readsHost" -}}
{{- if ne (toString .Values.settings.source) "cadvisor" }}true{{ end -}}
{{- end }}

{{- define "cgpulse.watchesPods" -}}
{{- if ne (toString .Values.settings.watch_pods) "false" }}true{{ end -}}
{{- end }}

{{- define "cgpulse.usesApi" -}}
{{- if or (include "cgpulse.watchesPods" .) (not .Values.access.tokenSecret) (not (include "cgpulse.readsHost" .)) }}true{{ end -}}
{{- end }}

{{- define "cgpulse.config" -}}
{{- $own := dict "http" "0.0.0.0:9810" "grpc" "0.0.0.0:9811" "state_dir" "/var/lib/cgpulse" }}
{{- if include "cgpulse.readsHost" . }}
  {{- $_ := set $own "cgroup_root" "/host/cgroup" }}
{{- end }}
{{- with .Values.host.criSocket }}
  {{- /* /var/run is an absolute link, which would lead back into the container. */}}
  {{- $_ := set $own "cri_socket" (print "/proc/1/root" (regexReplaceAll "^/var/run/" . "/run/")) }}
{{- end }}
{{- $_ := merge $own (include "cgpulse.accessConfig" . | fromYaml) }}
{{- range list "colocation" "amplification" }}
  {{- if ne (get $.Values .).mode "disabled" }}
    {{- if not (and (include "cgpulse.readsHost" $) (include "cgpulse.watchesPods" $)) }}
      {{- fail (print . ".mode needs the node's cgroups and pods. Leave out settings.source: cadvisor and settings.watch_pods: false.") }}
    {{- end }}
    {{- /* Its writer and conflict_pause hold for both. */}}
    {{- $_ := set $own "colocation" $.Values.colocation }}
  {{- end }}
{{- end }}
{{- if ne .Values.amplification.mode "disabled" }}
  {{- $_ := set $own "amplification" (pick .Values.amplification "mode") }}
{{- end }}
{{- mergeOverwrite (omit .Values.settings "cadvisor_url") $own | toYaml }}
{{- end }}
