{{- include "pilothouse.programme" . -}}
{{- range .Values.phaseRoots | default (list .) }}
{{- $run := .Values.resolved.run -}}
{{- /* Even one node needs its IMEX channel, or NCCL finds multi-node NVLink "available but not working". */ -}}
{{- if .Values.resolved.pod.computeDomain }}
---
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  {{- include "pilothouse.metadata" (list . "") | nindent 2 }}
spec:
  numNodes: {{ $run.nodes }}
  channel:
    resourceClaimTemplate:
      name: {{ $run.name }}-channel
{{- end }}
{{- end }}
