{{- include "pilothouse.programme" . -}}
{{- range .Values.phaseRoots | default (list .) }}
{{- if and .Values.resolved.run.metricsPort .Values.metrics.podMonitoring }}
---
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  {{- include "pilothouse.metadata" (list . "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ quote .Release.Name }}
      jobset.sigs.k8s.io/replicatedjob-name: {{ .Values.resolved.pod.metricsStage }}
      batch.kubernetes.io/job-completion-index: "0"
  endpoints:
    - {port: metrics, interval: 30s}
{{- end }}
{{- end }}
