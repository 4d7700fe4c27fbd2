{{- $shared := dict }}{{ include "pilothouse.sharedRoot" (list . $shared) -}}
{{- /* One for each folder: a client-side apply copies an object into an annotation, which holds 256 KiB. */ -}}
{{- range $suffix, $paths := include "pilothouse.runtimeFiles" $shared.root | fromJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list $shared.root $suffix) | nindent 2 }}
immutable: true
data:
  {{- range $paths }}
  {{ base . }}: |
    {{- $.Subcharts.runtime.Files.Get . | nindent 4 }}
  {{- end }}
{{- end }}
