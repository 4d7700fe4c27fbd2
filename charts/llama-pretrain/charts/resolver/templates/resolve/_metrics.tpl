{{/* run.metricsPort. */}}
{{- define "pilothouse.metrics" -}}
{{- $given := .values.metrics }}{{ $master := .values.network.masterPort | default 6002 | int -}}
{{- if eq (toString $given.enabled) "false" -}}
  {{- if $given.podMonitoring }}{{ include "pilothouse.notice" (list . "metrics.podMonitoring has no effect, as metrics.enabled is false") }}{{ end -}}
{{- else if and (or $given.enabled $given.port $given.podMonitoring) (ne .run.engine "probe") -}}
  {{- range .run.stages }}{{ if .trains }}{{ $_ := set $.run "metricsPort" ($given.port | default (add $master 2) | int) }}{{ $_ := set $.pod "metricsStage" .name }}{{ end }}{{ end -}}
  {{- if or (has (int .run.metricsPort) (list $master (add1 $master | int))) (gt (int .run.metricsPort) 65535) -}}
    {{- include "pilothouse.refuse" (list . "metrics.port={} is network.masterPort, the port after it, or above 65535; choose another" .run.metricsPort) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
