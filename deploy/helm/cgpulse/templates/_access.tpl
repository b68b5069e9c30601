{{/* Who may read, and over what TLS: the same for the agents and the controller. */}}
{{- define "cgpulse.accessConfig" -}}
{{- $own := dict }}
{{- if .Values.access.tokenSecret }}
  {{- $_ := set $own "token_file" "/etc/cgpulse/token/token" }}
{{- else }}
  {{- $_ := set $own "kubernetes_auth" true }}
{{- end }}
{{- if .Values.tls.secret }}
  {{- $_ := set $own "tls_cert_file" "/etc/cgpulse/tls/tls.crt" }}
  {{- $_ := set $own "tls_key_file" "/etc/cgpulse/tls/tls.key" }}
{{- else }}
  {{- $_ := set $own "tls_self_signed" true }}
{{- end }}
{{- toYaml $own }}
{{- end }}

{{- define "cgpulse.accessMounts" -}}
{{- if .Values.access.tokenSecret }}
- {name: token, mountPath: /etc/cgpulse/token, readOnly: true}
{{- end }}
{{- if .Values.tls.secret }}
- {name: tls, mountPath: /etc/cgpulse/tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "cgpulse.accessVolumes" -}}
{{- with .Values.access.tokenSecret }}
- name: token
  secret: {secretName: {{ quote . }}, items: [{key: token, path: token}]}
{{- end }}
{{- with .Values.tls.secret }}
- name: tls
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- end }}

{{/* Ends where the endpoint goes on. */}}
{{- define "cgpulse.scrapeEndpoint" -}}
{{- $monitor := .Values.serviceMonitor -}}
- port: https
  scheme: https
  interval: {{ $monitor.interval }}
  honorLabels: true
  authorization:
    credentials: {name: {{ .Values.access.tokenSecret | default (print (include "cgpulse.name" .) "-scrape-token") | quote }}, key: token}
  tlsConfig:
    {{- if $monitor.serverName }}
    serverName: {{ $monitor.serverName | quote }}
    ca:
      secret: {name: {{ required "serviceMonitor.serverName needs tls.secret, whose ca.crt it is checked against." .Values.tls.secret | quote }}, key: ca.crt}
    {{- else }}
    insecureSkipVerify: true
    {{- end }}
{{- end }}
