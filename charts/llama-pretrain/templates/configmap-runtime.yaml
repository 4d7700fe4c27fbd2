apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list . "-runtime") | nindent 2 }}
immutable: true
data:
  {{- range $path, $_ := .Files.Glob "pilothouse_pod/**.py" }}
  {{ replace "/" "." $path }}: |
    {{- $.Files.Get $path | nindent 4 }}
  {{- end }}
