{{- /* What an agent writes for amplification. The admission policies confine it. */}}
{{- if include "cgpulse.amplifies" . }}
{{ include "cgpulse.role" (dict "root" . "switch" "amplification" "name" "cpu-info") }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
