{{- include "pilothouse.programme" . -}}
{{- range $root := .Values.phaseRoots | default (list .) }}
{{- with and (not .Values.resolved.pod.secretFiles.values) .Values.resolved.pod.recipe }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list $root "-values") | nindent 2 }}
{{- if not $root.Values.resolved.pod.changeable }}
immutable: true
{{- end }}
data:
  values.json: |
    {{- include "pilothouse.escaped" . | nindent 4 }}
{{- end }}
{{- end }}
