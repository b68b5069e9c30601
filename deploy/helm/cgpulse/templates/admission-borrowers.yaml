{{- if include "cgpulse.lends" . }}
{{- $own := get (include "cgpulse.profiles" . | fromYaml) .Values.colocation.profile }}
{{- include "cgpulse.policy" (dict "root" . "switch" "colocation" "name" "borrowers") }}
  matchConstraints:
    resourceRules:
      # Extended resources cannot be added or resized later.
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  variables:
    - name: containers
      expression: object.spec.containers + object.spec.?initContainers.orValue([])
    {{- range $resource, $name := $own }}
    - name: {{ $resource }}Borrowers
      expression: variables.containers.filter(each, dyn(each).?resources.?limits[?'{{ $name }}'].orValue('0') != '0').map(each, each.name)
    {{- end }}
  validations:
    - expression: >-
        size(variables.cpuBorrowers) + size(variables.memoryBorrowers) == 0 ||
        namespaceObject.metadata.?labels[?'cgpulse.io/borrow'].orValue('') == 'true'
      reason: Forbidden
      messageExpression: >-
        'This namespace may not borrow. To allow it: kubectl label --overwrite namespace ' + request.namespace + ' cgpulse.io/borrow=true'
    - expression: variables.cpuBorrowers.all(name, name in variables.memoryBorrowers)
      message: A container that borrows {{ $own.cpu }} must also have a limit of {{ $own.memory }}, or nothing bounds its memory.
{{- end }}
