{{- include "pilothouse.programme" . -}}
{{- range .Values.phaseRoots | default (list .) }}
{{- if .Values.resolved.pod.secrets }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "pilothouse.metadata" (list . "-tokens") | nindent 2 }}
{{- /* Like the ConfigMaps whose place it takes. */}}
{{- if and .Values.resolved.pod.secretFiles (not .Values.resolved.pod.changeable) }}
immutable: true
{{- end }}
data:
  {{- range $name, $token := .Values.resolved.pod.secrets }}
  {{ quote $name }}: {{ b64enc $token | quote }}
  {{- end }}
{{- end }}
{{- end }}
