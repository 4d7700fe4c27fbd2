{{/* pod.recipe: the values as JSON, for pod 0 to keep in the artifact folder. Tokens and secret variables are masked.
With a credential anywhere else they go to the Secret, and the pod masks that.
What belongs to this one release is left out, so that they start the same run anywhere.
A phase's also have those of its whole programme, under that key. */}}
{{- define "pilothouse.recipe" -}}
{{- $arguments := list }}{{ $trees := list }}{{ $inPlugins := "" -}}
{{- range list .values .root.Whole | compact -}}
  {{- $tree := omit . "resolver" "runtime" "global" "embedded" "estimating" "known" "prebuiltWorkload" | deepCopy -}}
  {{- if $.run.embedded }}{{ $_ := unset ($tree.artifacts | default dict) "folder" }}{{ else }}{{ $_ := unset $tree "workingFolder" }}{{ end -}}
  {{- range prepend ($tree.phases | default list) $tree -}}
    {{- include "pilothouse.shareable" (list $ .) -}}
    {{- with (.training | default dict).plugin }}{{ $inPlugins = or $inPlugins (include "pilothouse.holdsCredential" (list $ (toString .) "python")) }}{{ end -}}
    {{- with .workload }}{{ $arguments = concat $arguments (.defaultArguments | default list) (.arguments | default list) }}{{ end -}}
  {{- end -}}
  {{- $trees = append $trees $tree -}}
{{- end -}}
{{- $values := first $trees }}
{{- if .root.Whole -}}
  {{- /* This phase's pods do not have the others' secrets, and so could not mask them. */ -}}
  {{- $whole := toJson (last $trees) -}}
  {{- range .masked }}{{ if ge (len .) 8 }}{{ $whole = replace (toJson . | trimPrefix "\"" | trimSuffix "\"") "[redacted]" $whole }}{{ end }}{{ end -}}
  {{- $_ := set $values "programme" (fromJson $whole) -}}
{{- end -}}
{{- $json := toJson $values -}}
{{- if le (len $json) 200000 }}
  {{- $_ := set .pod "recipe" $json -}}
  {{- $inArguments := include "pilothouse.maskedArguments" (list . $arguments) | contains "[redacted]" -}}
  {{- /* By shape alone, since names such as hfTokenSecret hold the name of a Secret. */ -}}
  {{- if or .pod.secretFiles $inArguments $inPlugins (include "pilothouse.credentialsIn" (list . $json "by shape") | fromJsonArray) -}}
    {{- include "pilothouse.hideFiles" (list . "values" (dict "values.json" $json)) -}}
  {{- end -}}
{{- else }}{{ include "pilothouse.notice" (list . "the values come to {} bytes, and over 200,000 the artifact folder keeps no values.yaml; put large files on a mount" (len $json)) }}{{ end -}}
{{- end -}}

{{/* Takes (list CONTEXT VALUES), which may be an entry of phases. */}}
{{- define "pilothouse.shareable" -}}
{{- $ctx := first . }}{{ $values := last . }}{{ $workload := $values.workload | default dict }}{{ $site := $values.site | default dict -}}
{{- range list "hfToken" "wandbKey" }}{{ if get $workload . }}{{ $_ := set $workload . "[redacted]" }}{{ end }}{{ end -}}
{{- range list $workload.envs $site.envs ($values.network | default dict).ncclSettings $site.ncclSettings }}{{ range compact (. | default list) -}}
  {{- if and .value (include "pilothouse.isSecretVariable" (list $ctx (.name | default "" | trim) (include "pilothouse.text" .value))) -}}
    {{- if kindIs "string" .value }}{{ $_ := set $ctx "masked" (append ($ctx.masked | default list) .value) }}{{ end -}}
    {{- $_ := set . "value" "[redacted]" -}}
  {{- end -}}
{{- end }}{{ end -}}
{{- with $values.training -}}
  {{- $_ := unset (.finetune | default dict) "prepared" -}}
  {{- with .checkpoint -}}
    {{- $_ := unset . "changeId" -}}
    {{- if or .rollbackId (not .loadFrom) }}{{ $_ := unset . "step" }}{{ $_ := unset . "rollbackId" }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
