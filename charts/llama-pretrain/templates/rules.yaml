{{- include "pilothouse.programme" . -}}
{{- range .Values.phaseRoots | default (list .) }}
{{- $run := .Values.resolved.run -}}
{{- if and $run.metricsPort .Values.metrics.podMonitoring -}}
{{- $of := printf "{run=%q}" $run.name }}{{ $where := printf "%s -n %s" $run.name $run.namespace }}{{ $limits := $run.resilience -}}
{{- $quiet := add $limits.startupTimeoutS $limits.saveTimeoutS | max (mul 10 $limits.stepTimeS .Values.resolved.pod.logInterval) 1800 }}
---
apiVersion: monitoring.googleapis.com/v1
kind: Rules
metadata:
  {{- include "pilothouse.metadata" (list . "") | nindent 2 }}
spec:
  groups:
    - name: pilothouse-{{ $run.name }}
      interval: 60s
      rules:
        {{- /* Nobody scrapes a run that has succeeded, so one that was last seen near its end is taken to have. */}}
        - alert: PilothouseRunSilent
          expr: |
            max by (run) (last_over_time(pilothouse_attempt_age_seconds{{ $of }}[1d]))
            unless max by (run) (pilothouse_attempt_age_seconds{{ $of }})
            unless min by (run) (last_over_time(pilothouse_remaining_seconds{{ $of }}[1d])) < 300
          for: 15m
          labels: {severity: critical}
          annotations: {summary: "{{ $run.name }} has stopped reporting: it has died, or is paused or queued. Next: pilothouse status {{ $where }}"}
        - alert: PilothouseRunStalled
          expr: max by (run) (pilothouse_last_step_age_seconds{{ $of }}) > {{ $quiet }}
          for: 5m
          labels: {severity: critical}
          annotations: {summary: "{{ $run.name }} makes no steps. Next: pilothouse stacks {{ $where }}"}
        - alert: PilothouseRunRestarting
          expr: max by (run) (pilothouse_restarts_total{{ $of }}) - min by (run) (min_over_time(pilothouse_restarts_total{{ $of }}[3h])) >= 3
          labels: {severity: warning}
          annotations: {summary: "{{ $run.name }} has restarted 3 times in 3 hours. Next: pilothouse diagnose {{ $where }}"}
        - alert: PilothouseCheckpointOld
          expr: |
            max by (run) (pilothouse_last_checkpoint_age_seconds{{ $of }})
            > clamp_min(3 * max by (run) (pilothouse_checkpoint_interval_seconds{{ $of }}), 21600)
          labels: {severity: warning}
          annotations: {summary: "{{ $run.name }} has not saved for hours. Next: pilothouse checkpoints {{ $where }}"}
        - alert: PilothouseGoodputLow
          expr: max by (run) (pilothouse_goodput_ratio{{ $of }}) < 0.9
          for: 12h
          labels: {severity: warning}
          annotations: {summary: "Under 90% of the time of {{ $run.name }} is useful. Next: pilothouse report {{ $where }}"}
{{- end }}
{{- end }}
