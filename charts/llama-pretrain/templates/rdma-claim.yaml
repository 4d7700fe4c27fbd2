{{- include "pilothouse.programme" . -}}
{{- range .Values.phaseRoots | default (list .) }}
{{- $run := .Values.resolved.run -}}
{{- if eq $run.network.mode "dra" }}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  {{- include "pilothouse.metadata" (list . "-rdma") | nindent 2 }}
spec:
  spec:
    devices:
      requests:
        - name: rdma
          exactly:
            deviceClassName: mrdma.google.com
            {{- /* Kueue cannot count a claim for All. */}}
            allocationMode: ExactCount
            count: {{ int $run.platform.rdmaNics }}
{{- end }}
{{- end }}
