{{- /* RBAC grants each write for the whole cluster. These policies narrow it to the node in the agent's token. */}}
{{- if include "cgpulse.lends" . }}
{{- $profiles := include "cgpulse.profiles" . | fromYaml }}
{{- $own := get $profiles .Values.colocation.profile }}
{{- $other := omit $profiles .Values.colocation.profile | values | first }}
{{- include "cgpulse.policy" (dict "root" . "switch" "colocation" "name" "own-node") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  {{- include "cgpulse.byAgent" . | nindent 2 }}
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: own, expression: "['{{ $own.cpu }}', '{{ $own.memory }}']"}
    - {name: former, expression: "['{{ $other.cpu }}', '{{ $other.memory }}']"}
  validations:
    - expression: request.name == variables.node
      reason: Forbidden
      message: An agent may change only the node that it runs on.
    # The status subresource also takes changes of labels and annotations.
    - expression: >-
        [variables.new, variables.old].all(side,
          side.metadata.all(key, key == 'managedFields' || variables.new.metadata[?key] == variables.old.metadata[?key]) &&
          side.status.all(key, key in ['capacity', 'allocatable'] || variables.new.status[?key] == variables.old.status[?key]))
      reason: Forbidden
      message: An agent may change only the capacity and allocatable of its node.
    # After a change of profile the agent withdraws the former resources.
    - expression: >-
        ['capacity', 'allocatable'].all(part,
          [variables.new.status[?part].orValue({})].all(new, [variables.old.status[?part].orValue({})].all(old,
            [new, old].all(side, side.all(key,
              key in variables.own || new[?key] == old[?key] ||
              key in variables.former && key in old && !quantity(new[?key].orValue('0')).isGreaterThan(quantity(old[key])))))))
      reason: Forbidden
      message: An agent may advertise only {{ $own.cpu }} and {{ $own.memory }}.
---
{{ include "cgpulse.policy" (dict "root" . "switch" "colocation" "name" "evictions") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
  {{- include "cgpulse.byAgent" . | nindent 2 }}
  validations:
    - expression: namespaceObject.metadata.?labels[?'cgpulse.io/borrow'].hasValue()
      reason: Forbidden
      message: An agent may evict only in namespaces that have the label cgpulse.io/borrow.
    - expression: {{ include "cgpulse.evictionIsMarked" "cgpulse" | quote }}
      reason: Forbidden
      message: An agent's eviction must have the label app.kubernetes.io/managed-by=cgpulse and the pod's UID.
---
{{ include "cgpulse.evictedPodPolicy" (dict "root" . "switch" "colocation" "name" "own-borrowers" "evictor" "cgpulse") }}
  {{- include "cgpulse.byAgent" . | nindent 2 }}
  validations:
    - expression: >-
        params.metadata.name != request.name ||
        params.spec.?nodeName.orValue('') == variables.node &&
        (params.spec.containers + params.spec.?initContainers.orValue([])).exists(container,
          ['{{ $own.cpu }}', '{{ $own.memory }}'].exists(name, dyn(container).?resources.?limits[?name].orValue('0') != '0'))
      reason: Forbidden
      message: An agent may evict only borrowers on the node that it runs on.
---
{{ include "cgpulse.policy" (dict "root" . "switch" "colocation" "name" "own-events") }}
  {{- include "cgpulse.ownEvents" . }}
{{- if .Values.colocation.serve_predictions }}
---
{{ include "cgpulse.policy" (dict "root" . "switch" "colocation" "name" "own-predictions" "isOptional" true) }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [prediction.crane.io], apiVersions: ["*"], operations: [UPDATE], resources: [timeseriespredictions/status]}
  {{- include "cgpulse.byAgent" . | nindent 2 }}
  validations:
    # Admission does not know a node's addresses, so an object that names one says by a label whose it is.
    - expression: >-
        oldObject.?spec.?targetRef.?name.orValue('') == variables.node ||
        oldObject.metadata.?labels[?'cgpulse.io/node'].orValue('') == variables.node
      reason: Forbidden
      message: An agent may answer only predictions whose targetRef.name or label cgpulse.io/node is its node's name.
{{- end }}
{{- end }}
{{- if include "cgpulse.amplifies" . }}
---
{{ include "cgpulse.policy" (dict "root" . "switch" "amplification" "name" "own-cpu-info") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  {{- include "cgpulse.byAgent" . | nindent 2 }}
    - {name: info, expression: "object.metadata.?annotations[?'node.koordinator.sh/cpu-basic-info'].orValue('')"}
  validations:
    - expression: request.name == variables.node
      reason: Forbidden
      message: An agent may change only the node that it runs on.
    - expression: >-
        object.?spec == oldObject.?spec && size(variables.info) <= 1024 &&
        {{- include "cgpulse.changesOnly" (list "metadata" "managedFields" "annotations") | nindent 8 }} &&
        {{- include "cgpulse.changesOnly" (list "metadata.?annotations" "node.koordinator.sh/cpu-basic-info") | nindent 8 }}
      reason: Forbidden
      message: An agent may change only the annotation node.koordinator.sh/cpu-basic-info, to at most 1024 characters.
---
{{- /* Each switch has its own, since either can be cleaned up alone. */}}
{{ include "cgpulse.policy" (dict "root" . "switch" "amplification" "name" "own-conflict-events") }}
  {{- include "cgpulse.ownEvents" . }}
{{- end }}

{{- define "cgpulse.ownEvents" }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
  {{- include "cgpulse.byAgent" . | nindent 2 }}
    - {name: source, expression: "dyn(object).?source.orValue({})"}
    - {name: subject, expression: "dyn(object).?involvedObject.orValue({})"}
  validations:
    - expression: >-
        variables.source.?component.orValue('') == 'cgpulse' && variables.source.?host.orValue('') == variables.node &&
        (variables.subject.?kind.orValue('') == 'Pod'
          ? namespaceObject.metadata.?labels[?'cgpulse.io/borrow'].hasValue()
          : variables.subject.?kind.orValue('') == 'Node' && variables.subject.?name.orValue('') == variables.node)
      reason: Forbidden
      message: An agent may record events only in its own name, about its node or a pod in a namespace that borrows.
{{- end }}
