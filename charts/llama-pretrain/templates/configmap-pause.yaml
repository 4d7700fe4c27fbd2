{{- include "pilothouse.programme" . -}}
{{- range .Values.phaseRoots | default (list .) }}
{{- /* A pod is not told why it must stop. `pilothouse pause` writes its time here, for the next attempt to record. */ -}}
{{- if not .Values.resolved.run.embedded }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list . "-pause") | nindent 2 }}
{{- /* With `data: {}`, Argo CD would keep trying to empty it. */}}
{{- end }}
{{- end }}
