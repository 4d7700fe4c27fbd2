{{/* pod.labels and pod.annotations: the user's, for every object, with the owner. */}}
{{- define "pilothouse.labels" -}}
{{- $word := "[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?" -}}
{{- $reserved := "^((kueue\\.x-k8s\\.io|jobset\\.sigs\\.k8s\\.io|batch\\.kubernetes\\.io|meta\\.helm\\.sh|pilothouse)/|app\\.kubernetes\\.io/(name|instance|part-of|managed-by)$|(job-name|controller-uid)$)" -}}
{{- range $kind := list "labels" "annotations" -}}
  {{- $marks := dict -}}
  {{- range $key, $value := get $.values $kind | default dict -}}
    {{- $text := include "pilothouse.text" $value -}}
    {{- if kindIs "invalid" $value -}}
    {{- else if not (regexMatch (printf "^([a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?/)?%s$" $word) $key) -}}
      {{- include "pilothouse.refuse" (list $ "{} has the key \"{}\"; write NAME or DOMAIN/NAME, where NAME has up to 63 letters, digits, -, _ or ." $kind $key) -}}
    {{- else if regexMatch $reserved $key -}}
      {{- include "pilothouse.refuse" (list $ "{} has {}, which the chart or a controller sets; use queue, priority, tasSettings or owner, or another key" $kind $key) -}}
    {{- else if and (eq $kind "labels") (not (regexMatch (printf "^(%s)?$" $word) $text)) -}}
      {{- include "pilothouse.refuse" (list $ "labels.{}={} is not up to 63 letters, digits, -, _ or . between two letters or digits; shorten it, or make it an annotation" $key $text) -}}
    {{- else }}{{ $_ := set $marks $key $text }}{{ end -}}
  {{- end -}}
  {{- $_ := set $.pod $kind $marks -}}
{{- end -}}
{{- with .values.owner }}{{ $_ := set $.run "owner" (include "pilothouse.text" .) }}{{ end -}}
{{- with include "pilothouse.text" .values.owner | trim -}}
  {{- $_ := set $.pod.annotations "pilothouse/owner" . -}}
  {{- $_ := set $.pod.labels "pilothouse/owner" (regexReplaceAll "[^-_.A-Za-z0-9]" . "_" | trunc 63 | trimAll "-_.") -}}
{{- end -}}
{{- end -}}
