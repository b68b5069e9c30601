{{- define "cgpulse.switches" -}}
colocation amplification sharing rightsizing
{{- end }}

{{/* The switches that are active, with a space between. */}}
{{- define "cgpulse.activeSwitches" -}}
{{- $active := list }}
{{- range include "cgpulse.switches" . | splitList " " }}
  {{- if eq (toString (get $.Values . | default dict).mode) "active" }}{{ $active = append $active . }}{{ end }}
{{- end }}
{{- join " " $active }}
{{- end }}

{{/* Those of them that leave something on the nodes, and so have a guard. */}}
{{- define "cgpulse.guardedSwitches" -}}
{{- without (include "cgpulse.activeSwitches" . | splitList " ") "sharing" "rightsizing" | join " " }}
{{- end }}

{{/* For what the agents cannot do without. The guards keep such an object, and its label, until a cleanup. */}}
{{- define "cgpulse.neededLabels" -}}
{{- $labels := dict }}
{{- range include "cgpulse.guardedSwitches" . | splitList " " | compact }}
  {{- $_ := set $labels (print "needed-by.cgpulse.io/" .) $.Release.Namespace }}
{{- end }}
{{- with $labels }}{{ toYaml . }}{{ end }}
{{- end }}

{{/*
For a cluster-wide object that exists only for one switch. `cgpulse cleanup` finds it by these labels.
Takes root, switch, and optionally component and labels.
Without the annotation, Argo CD would prune it before it finds that the DaemonSet may not change.
*/}}
{{- define "cgpulse.partMetadata" -}}
{{- $own := dict "cgpulse.io/switch" .switch "cgpulse.io/namespace" .root.Release.Namespace "app.kubernetes.io/component" (.component | default "agent") -}}
labels:
  {{- merge $own (.labels | default dict) (include "cgpulse.labels" .root | fromYaml) | toYaml | nindent 2 }}
annotations:
  argocd.argoproj.io/sync-options: PruneLast=true
{{- end }}

{{/*
A role with its binding, to the service account of its component. Ends with `rules:`.
Takes the same, and optionally a name other than the switch's, and the one namespace in which it holds.
*/}}
{{- define "cgpulse.role" -}}
{{- $account := get (dict "agent" "cgpulse.name" "controller" "cgpulse.controllerName" "cleanup" "cgpulse.hookName") (.component | default "agent") }}
{{- $kind := ternary "ClusterRole" "Role" (not .namespace) }}
{{- $metadata := include "cgpulse.partMetadata" . | fromYaml }}
{{- $_ := set $metadata "name" (print (include "cgpulse.clusterName" .root) ":" (.name | default .switch)) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include $account .root }}, namespace: {{ .root.Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
{{- end }}

{{/* Takes root and name. */}}
{{- define "cgpulse.policyName" -}}
{{ .name }}.{{ include "cgpulse.name" .root }}.{{ .root.Release.Namespace }}
{{- end }}

{{/*
No policy can guard a policy, so a finalizer keeps it in force through an uninstall that was refused.
One that can go with no cleanup says isOptional.
*/}}
{{- define "cgpulse.policyMetadata" -}}
name: {{ include "cgpulse.policyName" . }}
{{ include "cgpulse.partMetadata" . }}
{{- if not .isOptional }}
finalizers: [cgpulse.io/cleanup]
{{- end }}
{{- end }}

{{/* Takes the same, and as binding what to add to its spec. */}}
{{- define "cgpulse.policyBinding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "cgpulse.policyMetadata" . | nindent 2 }}
spec:
  {{- merge (dict) (.binding | default dict) (dict "policyName" (include "cgpulse.policyName" .) "validationActions" (list "Deny")) | toYaml | nindent 2 }}
{{- end }}

{{/* A policy with its binding. Ends where the policy's own spec goes on. */}}
{{- define "cgpulse.policy" -}}
{{ include "cgpulse.policyBinding" . }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "cgpulse.policyMetadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
{{- end }}

{{/*
The same for a policy about the pod of an Eviction, which tells nothing of it. So the pods of its namespace are the
parameters, and the policy runs once for each. It also takes an evictor, whose label spares all other evictions that cost.
*/}}
{{- define "cgpulse.evictedPodPolicy" -}}
{{ include "cgpulse.policy" (merge (dict "binding" (dict "paramRef" (dict "selector" dict "parameterNotFoundAction" "Allow"))) .) }}
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    objectSelector:
      matchLabels: {app.kubernetes.io/managed-by: {{ .evictor }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
{{- end }}

{{/* In CEL, that an Eviction cannot pass by such a policy. Takes the evictor. */}}
{{- define "cgpulse.evictionIsMarked" -}}
dyn(object).metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == '{{ . }}' && dyn(object).?deleteOptions.?preconditions.?uid.hasValue()
{{- end }}

{{/* A Job's name is also a label's value. */}}
{{- define "cgpulse.hookName" -}}
{{ include "cgpulse.name" . | trunc 55 }}-cleanup
{{- end }}
