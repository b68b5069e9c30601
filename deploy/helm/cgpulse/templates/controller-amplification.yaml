{{- if ne .Values.amplification.mode "disabled" }}
{{- $part := dict "root" . "switch" "amplification" "component" "controller" }}
{{- $source := .Values.amplification.config_map | splitList "/" }}
{{- $namespace := ternary (first $source) .Release.Namespace (eq (len $source) 2) }}
{{- $ratio := "node.koordinator.sh/resource-amplification-ratio" }}
{{- $records := list "node.koordinator.sh/raw-allocatable" "cgpulse.io/amplified-allocatable" -}}
{{ include "cgpulse.role" $part }}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  # To warn when a lower ratio leaves a node less than its pods request.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- if include "cgpulse.amplifies" . }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
---
{{ include "cgpulse.role" (merge (dict "namespace" $namespace) $part) }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ last $source | quote }}], verbs: [list, watch]}
{{- if include "cgpulse.amplifies" . }}
---
{{ include "cgpulse.webhook" $part }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status], scope: Cluster}
    matchConditions:
      - name: amplified
        expression: object.metadata.?annotations.orValue({}).exists(key, key in {{ prepend $records $ratio | toJson }})
      # An agent may not change CPU or memory, so its lending would be refused if the webhook corrected them on the way.
      - name: not-in-passing
        expression: >-
          !request.userInfo.username.startsWith('system:serviceaccount:') ||
          request.userInfo.username == '{{ include "cgpulse.controllerUser" . }}' ||
          object.metadata.?annotations[?'{{ $ratio }}'] != oldObject.metadata.?annotations[?'{{ $ratio }}'] ||
          ['cpu', 'memory'].exists(name, object.?status.?allocatable[?name] != oldObject.?status.?allocatable[?name])
---
{{- /* A policy sees the node after the webhook, so it has to admit the webhook's changes too. */}}
{{ include "cgpulse.policy" (merge (dict "name" "node-ratios") $part) }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  {{- include "cgpulse.byController" . | nindent 2 }}
  validations:
    - expression: >-
        {{- include "cgpulse.changesOnly" (list "metadata" "managedFields" "annotations") | nindent 8 }} &&
        {{- include "cgpulse.changesOnly" (concat (list "metadata.?annotations" $ratio "node.koordinator.sh/cpu-normalization-ratio") $records) | nindent 8 }} &&
        {{- include "cgpulse.changesOnly" (list "status" "allocatable") | nindent 8 }} &&
        {{- include "cgpulse.changesOnly" (list "status.?allocatable" "cpu" "memory") | nindent 8 }}
      reason: Forbidden
      message: The controller may change only a node's ratios, and its allocatable CPU and memory.
{{- end }}
{{- end }}
