{{- include "pilothouse.programme" . -}}
{{- range .Values.phaseRoots | default (list .) }}
{{- if and .Values.resolved.pod.configFiles (not .Values.resolved.pod.secretFiles.config) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list . "-config") | nindent 2 }}
immutable: true
data:
  {{- include "pilothouse.configMapData" .Values.resolved.pod.configFiles | nindent 2 }}
{{- end }}
{{- end }}
