{{- if .Values.metrics.podMonitoring -}}
apiVersion: monitoring.googleapis.com/v1
kind: Rules
metadata:
  {{- include "keeper.metadata" (list . "" .Release.Namespace) | nindent 2 }}
spec:
  groups:
    - name: pilothouse-keeper
      interval: 60s
      rules:
        - alert: PilothouseKeeperDown
          expr: absent(pilothouse_keeper_following == 1)
          for: 10m
          labels: {severity: critical}
          annotations: {summary: "The keeper is not running, or cannot reach the API server. Next: kubectl -n {{ .Release.Namespace }} logs deployment/pilothouse-keeper"}
        - alert: PilothouseRunInTrouble
          expr: max by (run, run_namespace, kind) (pilothouse_keeper_run_in_trouble) == 1
          labels: {severity: critical}
          annotations: {summary: "{{ `{{ $labels.run }} is {{ $labels.kind }}. Next: pilothouse status {{ $labels.run }} -n {{ $labels.run_namespace }}` }}"}
{{- end }}
