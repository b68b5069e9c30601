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

{{/* Takes root and name. */}}
{{- define "cgpulse.policyName" -}}
{{ .name }}.{{ include "cgpulse.name" .root }}.{{ .root.Release.Namespace }}
{{- end }}

{{/*
No policy can guard a policy, so a finalizer keeps it in force through an uninstall that was refused.
One that can go while its switch stays active says isOptional.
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

{{/* A Job's name is also a label's value. */}}
{{- define "cgpulse.hookName" -}}
{{ include "cgpulse.name" . | trunc 55 }}-cleanup
{{- end }}
