{{/* Values as people type them. */}}

{{/* Any scalar as text. Numbers go through JSON, or a million would print as 1e+06. */}}
{{- define "pilothouse.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else if not (kindIs "invalid" .) }}{{ toJson . }}{{ end -}}
{{- end -}}

{{/* A name without case or punctuation, so that FP8-MX matches fp8_mx. */}}
{{- define "pilothouse.bare" -}}
{{- regexReplaceAll "[^a-z0-9]" (include "pilothouse.text" . | lower) "" -}}
{{- end -}}

{{/* A list, "a,b", "a b" or "[a, 'b']" as a JSON list of words. */}}
{{- define "pilothouse.words" -}}
{{- $items := kindIs "slice" . | ternary . (list .) -}}
{{- $words := list -}}
{{- range $items }}{{ $words = concat $words (regexFindAll "[^\\s,;'\"\\[\\]]+" (include "pilothouse.text" .) -1) }}{{ end -}}
{{- toJson $words -}}
{{- end -}}

{{/* Takes (list CONTEXT KEY VALUE) and gives seconds; 0 for no value. */}}
{{- define "pilothouse.seconds" -}}
{{- $text := include "pilothouse.text" (index . 2) | lower | nospace -}}
{{- $seconds := 0.0 -}}
{{- if regexMatch "^([0-9]+-)?[0-9]+:[0-5][0-9]:[0-5][0-9]$" $text -}}
  {{- $units := list 1 60 3600 86400 -}}
  {{- range $i, $part := regexSplit "[-:]" $text -1 | reverse }}{{ $seconds = addf $seconds (mulf (float64 $part) (index $units $i)) }}{{ end -}}
{{- else if regexMatch "^[0-9]+$" $text -}}
  {{- $seconds = float64 $text -}}
{{- else if regexMatch "^([0-9]+(\\.[0-9]+)?(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?))+$" $text -}}
  {{- $units := dict "d" 86400 "h" 3600 "m" 60 "s" 1 -}}
  {{- range regexFindAll "[0-9.]+[a-z]" $text -1 }}{{ $seconds = addf $seconds (mulf (regexFind "[0-9.]+" . | float64) (get $units (trunc -1 .))) }}{{ end -}}
{{- end -}}
{{- if and $text (or (lt $seconds 1.0) (gt $seconds 1e9)) -}}
  {{- include "pilothouse.refuse" (list (first .) "{}={} is not a duration between a second and 30 years; write 90s, 30m, 4h, 1h30m, 04:00:00 or 2-00:00:00" (index . 1) (index . 2)) -}}
{{- else -}}
  {{- ceil $seconds | int -}}
{{- end -}}
{{- end -}}

{{/* Takes (list VALUE STEP) and names the multiples of STEP on either side of VALUE. */}}
{{- define "pilothouse.nearestMultiples" -}}
{{- $step := last . }}{{ $below := mul (div (first .) $step) $step -}}
{{- if $below }}{{ $below }} or {{ end }}{{ add $below $step -}}
{{- end -}}

{{/* Takes (list CONTEXT WHERE VALUE). Helm holds a values file's numbers as floats, so a long one has lost digits. */}}
{{- define "pilothouse.exactNumber" -}}
{{- $value := last . -}}
{{- if and (kindIs "float64" $value) (gt (maxf $value (mulf $value -1)) 9007199254740992.0) -}}
  {{- include "pilothouse.refuse" (list (first .) "YAML has read {} as the number {}, and has not kept it as it was written; quote it" (index . 1) $value) -}}
{{- end -}}
{{- end -}}
