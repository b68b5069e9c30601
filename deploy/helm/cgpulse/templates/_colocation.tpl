{{/* Empty unless colocation may write. */}}
{{- define "cgpulse.lends" -}}
{{- if eq .Values.colocation.mode "active" }}true{{ end -}}
{{- end }}

{{- define "cgpulse.writesCgroups" -}}
{{- if and (or (include "cgpulse.lends" .) (include "cgpulse.amplifies" .)) (eq .Values.colocation.writer "cgroupfs") }}true{{ end -}}
{{- end }}

{{/* The extended resources of each profile. */}}
{{- define "cgpulse.profiles" -}}
default: {cpu: mixer.io/ext-cpu, memory: mixer.io/ext-memory}
crane: {cpu: gocrane.io/cpu, memory: gocrane.io/memory}
{{- end }}

{{/* Ends with the variables, so that a policy can add to them. A token that no pod holds names no node. */}}
{{- define "cgpulse.byAgent" -}}
matchConditions:
  - name: by-an-agent
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "cgpulse.name" . }}'
variables:
  - name: node
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue(['(no node)'])[0]
{{- end }}
