{{/* pod.recipe: the values as JSON, for pod 0 to keep in the artifact folder. It masks what only it can tell is secret.
What belongs to this one release is left out, so that they start the same run anywhere. */}}
{{- define "pilothouse.recipe" -}}
{{- $values := omit .values "resolver" "runtime" "global" "embedded" "estimating" | deepCopy -}}
{{- range list "hfToken" "wandbKey" }}{{ if get $values.workload . }}{{ $_ := set $values.workload . "[redacted]" }}{{ end }}{{ end -}}
{{- $_ := unset ($values.training.finetune | default dict) "prepared" -}}
{{- with $values.training.checkpoint -}}
  {{- if or .rollbackId (not .loadFrom) }}{{ $_ := unset . "step" }}{{ $_ := unset . "rollbackId" }}{{ end -}}
{{- end -}}
{{- if .run.embedded }}{{ $_ := unset $values.artifacts "folder" }}{{ else }}{{ $_ := unset $values "workingFolder" }}{{ end -}}
{{- $json := toJson $values -}}
{{- if le (len $json) 200000 }}{{ $_ := set .pod "recipe" $json -}}
{{- else }}{{ include "pilothouse.notice" (list . "the values come to {} bytes, and over 200,000 the artifact folder keeps no values.yaml; put large files on a mount" (len $json)) }}{{ end -}}
{{- end -}}
