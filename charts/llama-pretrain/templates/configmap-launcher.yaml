{{- include "pilothouse.programme" . -}}
{{- range .Values.phaseRoots | default (list .) }}
{{- if not .Values.resolved.pod.secretFiles.launcher }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list . "-launcher") | nindent 2 }}
immutable: true
data:
  {{- dict "launch-workload.sh" .Values.resolved.pod.launcher | include "pilothouse.configMapData" | nindent 2 }}
{{- end }}
{{- end }}
