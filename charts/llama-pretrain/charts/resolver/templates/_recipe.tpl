{{/* pod.recipe: the values as JSON, for pod 0 to keep in the artifact folder. Tokens and secret variables are masked.
With a credential anywhere else they go to the Secret, and the pod masks that.
What belongs to this one release is left out, so that they start the same run anywhere. */}}
{{- define "pilothouse.recipe" -}}
{{- $values := omit .values "resolver" "runtime" "global" "embedded" "estimating" "known" "prebuiltWorkload" | deepCopy -}}
{{- range list "hfToken" "wandbKey" }}{{ if get $values.workload . }}{{ $_ := set $values.workload . "[redacted]" }}{{ end }}{{ end -}}
{{- range list $values.workload.envs $values.site.envs $values.network.ncclSettings $values.site.ncclSettings }}{{ range compact (. | default list) -}}
  {{- if and .value (include "pilothouse.isSecretVariable" (list $ (.name | default "" | trim) (include "pilothouse.text" .value))) }}{{ $_ := set . "value" "[redacted]" }}{{ end -}}
{{- end }}{{ end -}}
{{- $_ := unset ($values.training.finetune | default dict) "prepared" -}}
{{- with $values.training.checkpoint -}}
  {{- $_ := unset . "changeId" -}}
  {{- if or .rollbackId (not .loadFrom) }}{{ $_ := unset . "step" }}{{ $_ := unset . "rollbackId" }}{{ end -}}
{{- end -}}
{{- if .run.embedded }}{{ $_ := unset $values.artifacts "folder" }}{{ else }}{{ $_ := unset $values "workingFolder" }}{{ end -}}
{{- $json := toJson $values -}}
{{- if le (len $json) 200000 }}
  {{- $_ := set .pod "recipe" $json -}}
  {{- $arguments := concat ($values.workload.defaultArguments | default list) ($values.workload.arguments | default list) -}}
  {{- $inArguments := include "pilothouse.maskedArguments" (list . $arguments) | contains "[redacted]" -}}
  {{- /* By shape alone, since names such as hfTokenSecret hold the name of a Secret. */ -}}
  {{- if or .pod.secretFiles $inArguments (include "pilothouse.credentialsIn" (list . $json "by shape") | fromJsonArray) -}}
    {{- include "pilothouse.hideFiles" (list . "values" (dict "values.json" $json)) -}}
  {{- end -}}
{{- else }}{{ include "pilothouse.notice" (list . "the values come to {} bytes, and over 200,000 the artifact folder keeps no values.yaml; put large files on a mount" (len $json)) }}{{ end -}}
{{- end -}}
