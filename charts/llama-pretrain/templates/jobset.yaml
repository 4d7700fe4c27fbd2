{{- include "pilothouse.resolve" . -}}
{{- $run := .Values.resolved.run -}}
{{- $labels := dict }}{{ $annotations := dict "pilothouse/artifacts" ($run.artifacts.url | default $run.artifacts.folder) -}}
{{- range $key, $value := dict "queue-name" $run.queue "priority-class" .Values.priority "max-exec-time-seconds" $run.resilience.timeLimitS -}}
  {{- if and $run.queue $value }}{{ $_ := set $labels (print "kueue.x-k8s.io/" $key) (toString $value) }}{{ end -}}
{{- end -}}
{{- with .Values.dwsSettings.maxRunDurationSeconds }}{{ $_ := set $annotations "provreq.kueue.x-k8s.io/maxRunDurationSeconds" (int . | toString) }}{{ end -}}
{{- /* `suspend` is left to Kueue's webhook: with it here, a Helm 4 upgrade conflicts with Kueue over the field. */ -}}
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  {{- include "pilothouse.metadata" (list . "" $labels $annotations) | nindent 2 }}
spec:
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  # The exit codes are those of pilothouse_pod/records/exit_codes.py. Any other failure restarts, up to maxRestarts.
  failurePolicy:
    maxRestarts: {{ $run.resilience.maxRestarts }}
    restartStrategy: BlockingRecreate
    rules:
      - name: fatal
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: ['exit code 42\b']
      - name: interrupted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: [DisruptionTarget, TerminatedByKueue, 'exit code 143\b']
      - name: timeLimit
        action: FailJobSet
        onJobFailureReasons: [DeadlineExceeded]
  replicatedJobs:
    {{- range $i, $stage := $run.stages }}
    - name: {{ $stage.name }}
      replicas: 1
      {{- if $i }}
      dependsOn:
        - {name: {{ (index $run.stages (sub $i 1)).name }}, status: {{ empty $stage.waits | ternary "Complete" "Ready" }}}
      {{- end }}
      template:
        metadata:
          {{- include "pilothouse.marked" (list $ dict dict) | nindent 10 }}
        spec:
          completionMode: Indexed
          parallelism: {{ $stage.nodes }}
          completions: {{ $stage.nodes }}
          {{- /* The probe goes on when one of its pods fails. */}}
          {{ eq $run.engine "probe" | ternary "backoffLimitPerIndex" "backoffLimit" }}: 0
          {{- with $run.resilience.timeLimitS }}
          activeDeadlineSeconds: {{ . }}
          {{- end }}
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions: [{type: DisruptionTarget, status: "True"}, {type: TerminatedByKueue, status: "True"}]
              - action: FailJob
                onExitCodes: {containerName: workload, operator: In, values: [42, 143]}
          template:
            {{- include "pilothouse.pod" (list $ $stage) | nindent 12 }}
    {{- end }}
