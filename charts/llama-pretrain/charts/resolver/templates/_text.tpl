{{/* Users' text in a manifest. JSON leaves these characters as they are; YAML refuses them or takes them for line ends. */}}
{{- define "pilothouse.awkward" -}}[\x{7f}-\x{9f}\x{feff}\x{fffe}\x{ffff}]{{- end -}}

{{/* Makes JSON text safe as YAML. */}}
{{- define "pilothouse.escaped" -}}
{{- $json := . -}}
{{- range regexFindAll (include "pilothouse.awkward" .) . -1 | uniq -}}
  {{- $json = replace . (printf "%+q" . | trimAll "\"" | replace `\x` `\u00`) $json -}}
{{- end -}}
{{- $json -}}
{{- end -}}

{{/* A ConfigMap's data: as blocks of lines, unless toYaml would lose something. */}}
{{- define "pilothouse.configMapData" -}}
{{- $json := toJson . -}}
{{- if regexMatch (include "pilothouse.awkward" .) $json }}{{ include "pilothouse.escaped" $json }}{{ else }}{{ toYaml . }}{{ end -}}
{{- end -}}
