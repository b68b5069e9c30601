{{/* Empty unless amplification may write. */}}
{{- define "cgpulse.amplifies" -}}
{{- if eq .Values.amplification.mode "active" }}true{{ end -}}
{{- end }}

{{/* In CEL, that an update changes only some keys of a map or object. Takes its path, and then those keys. */}}
{{- define "cgpulse.changesOnly" -}}
[dyn(object).?{{ first . }}.orValue({})].all(new, [dyn(oldObject).?{{ first . }}.orValue({})].all(old,
[new, old].all(side, side.all(key, key in {{ rest . | toJson }} || new[?key] == old[?key]))))
{{- end }}
