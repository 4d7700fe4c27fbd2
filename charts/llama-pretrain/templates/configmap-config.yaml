{{- include "pilothouse.resolve" . -}}
{{- if .Values.resolved.pod.configFiles -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list . "-config") | nindent 2 }}
immutable: true
data:
  {{- include "pilothouse.configMapData" .Values.resolved.pod.configFiles | nindent 2 }}
{{- end }}
