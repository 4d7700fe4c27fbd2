{{- $shared := dict }}{{ include "pilothouse.sharedRoot" (list . $shared) -}}
{{- include "pilothouse.keepBegunRuns" . -}}
{{- if .Values.phaseRoots -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list $shared.root "-programme") | nindent 2 }}
data:
  phases: {{ join "," $shared.root.Values.phase.names | quote }}
{{- end }}
