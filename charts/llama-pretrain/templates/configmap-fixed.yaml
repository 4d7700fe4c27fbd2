{{- include "pilothouse.programme" . -}}
{{- range .Values.phaseRoots | default (list .) }}
{{- /* Argo CD cannot look at the cluster as `helm upgrade` does. It applies this first, and stops if it has changed. */ -}}
{{- if .Values.resolved.pod.changeable }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list . "-fixed" dict (dict "argocd.argoproj.io/sync-wave" "-1")) | nindent 2 }}
immutable: true
data:
  digest: {{ include "pilothouse.digest" .Values.resolved.allocation.fixed | quote }}
{{- end }}
{{- end }}
