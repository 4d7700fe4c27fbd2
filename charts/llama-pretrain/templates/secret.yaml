{{- include "pilothouse.resolve" . -}}
{{- if .Values.resolved.pod.secrets -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "pilothouse.metadata" (list . "-tokens") | nindent 2 }}
data:
  {{- range $name, $token := .Values.resolved.pod.secrets }}
  {{ $name }}: {{ b64enc $token | quote }}
  {{- end }}
{{- end }}
