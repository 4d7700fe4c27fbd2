{{- include "pilothouse.programme" . -}}
{{- range .Values.phaseRoots | default (list .) }}
{{- /* The controller makes these objects when they are needed, and notes here how far the scoring is. */ -}}
{{- if include "pilothouse.isEvaluated" . }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list . "-evaluator") | nindent 2 }}
data:
  objects.json: |
    {{- include "pilothouse.evaluatorObjects" . | include "pilothouse.escaped" | nindent 4 }}
{{- end }}
{{- end }}
