{{- include "pilothouse.resolve" . -}}
{{- with and (not .Values.resolved.pod.secretFiles.values) .Values.resolved.pod.recipe -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list $ "-values") | nindent 2 }}
{{- if not $.Values.resolved.pod.changeable }}
immutable: true
{{- end }}
data:
  values.json: |
    {{- include "pilothouse.escaped" . | nindent 4 }}
{{- end }}
