{{- if .Values.metrics.podMonitoring -}}
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  {{- include "keeper.metadata" (list . "" .Release.Namespace) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "keeper.selector" . | nindent 6 }}
  endpoints:
    - {port: metrics, interval: 30s}
{{- end }}
