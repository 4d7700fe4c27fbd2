{{- include "pilothouse.resolve" . -}}
{{- /* One for each folder: a client-side apply copies an object into an annotation, which holds 256 KiB. */ -}}
{{- range $suffix, $paths := include "pilothouse.runtimeFiles" . | fromJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list $ $suffix) | nindent 2 }}
immutable: true
data:
  {{- range $paths }}
  {{ replace "/" "." . }}: |
    {{- $.Subcharts.runtime.Files.Get . | nindent 4 }}
  {{- end }}
{{- end }}
