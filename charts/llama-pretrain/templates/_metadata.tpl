{{- define "pilothouse.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/part-of: pilothouse
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes (list ROOT NAME_SUFFIX). */}}
{{- define "pilothouse.metadata" -}}
{{- $root := first . -}}
name: {{ print $root.Release.Name (last .) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "pilothouse.labels" $root | nindent 2 }}
{{- end -}}
