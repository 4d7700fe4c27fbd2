{{- include "pilothouse.programme" . -}}
{{- range $root := .Values.phaseRoots | default (list .) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list . "-run") | nindent 2 }}
{{- if not $root.Values.resolved.pod.changeable }}
immutable: true
{{- end }}
data:
  allocation.json: |
    {{- toPrettyJson .Values.resolved.allocation | include "pilothouse.escaped" | nindent 4 }}
  {{- /* This makes the mount a folder from which Hugging Face's libraries build the model. */}}
  {{- with dig "model" "config" "" .Values.resolved.run }}
  config.json: {{ toJson . | include "pilothouse.escaped" }}
  {{- end }}
{{- end }}
