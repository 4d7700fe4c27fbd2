apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "keeper.metadata" (list . "" .Release.Namespace) | nindent 2 }}
data:
  {{- range $path, $text := include "keeper.program" . | fromJson }}
  {{- dict (replace "/" "." $path) $text | toYaml | nindent 2 }}
  {{- end }}
