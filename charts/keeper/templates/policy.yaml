{{- /* RBAC cannot tell Pilothouse's pods from others, nor one field of a node from another. This does, for the keeper alone. */ -}}
{{- /* CEL: the maps NEW and OLD are equal, apart from KEYS. Takes (list NEW OLD KEYS). */ -}}
{{- define "keeper.sameExcept" -}}
{{- $new := index . 0 }}{{ $old := index . 1 }}{{ $keys := last . | toJson -}}
{{ $new }}.all(k, k in {{ $keys }} || (k in {{ $old }} && {{ $new }}[k] == {{ $old }}[k])) && {{ $old }}.all(k, k in {{ $keys }} || k in {{ $new }})
{{- end -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "keeper.metadata" (list . "" "") | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE, DELETE], resources: [nodes, pods, pods/status]}
      - {apiGroups: [kueue.x-k8s.io], apiVersions: ["*"], operations: [UPDATE, DELETE], resources: [workloads]}
  matchConditions:
    - name: only-the-keeper
      expression: request.userInfo.?username.orValue('') == 'system:serviceaccount:{{ .Release.Namespace }}:pilothouse-keeper'
  variables:
    - {name: kind, expression: request.resource.resource}
    - {name: updates, expression: request.operation == 'UPDATE'}
    {{- range $age, $object := dict "new" "object" "old" "oldObject" }}
    - {name: {{ $age }}Metadata, expression: "dyn({{ $object }}.metadata)"}
    - {name: {{ $age }}Labels, expression: "dyn({{ $object }}.metadata).?labels.orValue({})"}
    - {name: {{ $age }}Annotations, expression: "dyn({{ $object }}.metadata).?annotations.orValue({})"}
    - {name: {{ $age }}Spec, expression: "dyn({{ $object }}).?spec.orValue({})"}
    - {name: {{ $age }}Taints, expression: "variables.{{ $age }}Spec.?taints.orValue([]).filter(t, t.key != 'pilothouse/quarantined' || t.effect != 'NoSchedule')"}
    {{- end }}
  validations:
    - message: the keeper may touch only the pods of Pilothouse's runs
      expression: >-
        variables.kind != 'pods' ||
        (variables.oldLabels[?'app.kubernetes.io/part-of'].orValue('') == 'pilothouse' && 'jobset.sigs.k8s.io/jobset-name' in variables.oldLabels)
    - message: the keeper may touch only the Workloads of Pilothouse's runs
      expression: >-
        variables.kind != 'workloads' ||
        variables.oldSpec.podSets.exists(pods, pods.template.?metadata.?labels[?'app.kubernetes.io/part-of'].orValue('') == 'pilothouse')
    - message: of a node's spec the keeper may change only its own taint
      expression: >-
        variables.kind != 'nodes' ||
        (variables.newTaints == variables.oldTaints && {{ include "keeper.sameExcept" (list "variables.newSpec" "variables.oldSpec" (list "taints")) }})
    - message: of a Workload's spec the keeper may change only `active`
      expression: >-
        variables.kind != 'workloads' || !variables.updates ||
        ({{ include "keeper.sameExcept" (list "variables.newSpec" "variables.oldSpec" (list "active")) }})
    - message: the keeper may change only its own label and annotations
      expression: >-
        !variables.updates ||
        ({{ include "keeper.sameExcept" (list "variables.newLabels" "variables.oldLabels" (list "pilothouse/probe")) }} &&
        {{ include "keeper.sameExcept" (list "variables.newAnnotations" "variables.oldAnnotations" (list "pilothouse/quarantine" "pilothouse/failures" "pilothouse/requeuing" "pilothouse/image-id")) }} &&
        {{ include "keeper.sameExcept" (list "variables.newMetadata" "variables.oldMetadata" (list "labels" "annotations" "managedFields" "resourceVersion" "generation")) }})
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "keeper.metadata" (list . "" "") | nindent 2 }}
spec:
  policyName: pilothouse-keeper
  validationActions: [Deny]
