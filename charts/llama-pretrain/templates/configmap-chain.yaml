{{- include "pilothouse.programme" . -}}
{{- range .Values.phaseRoots | default (list .) }}
{{- /* The controller writes a key here for each stage whose turn has come. */ -}}
{{- if and .Values.resolved.pod.chained (not .Values.resolved.run.embedded) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list . "-chain") | nindent 2 }}
{{- end }}
{{- end }}
