{{- include "pilothouse.resolve" . -}}
{{- $run := .Values.resolved.run -}}
{{- /* `suspend` is left to Kueue's webhook: with it here, a Helm 4 upgrade conflicts with Kueue over the field. */ -}}
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  {{- include "pilothouse.metadata" (list . "") | nindent 2 }}
    {{- with $run.queue }}
    kueue.x-k8s.io/queue-name: {{ quote . }}
    {{- with $.Values.priority }}
    kueue.x-k8s.io/priority-class: {{ quote . }}
    {{- end }}
    {{- with $run.resilience.timeLimitS }}
    kueue.x-k8s.io/max-exec-time-seconds: {{ quote . }}
    {{- end }}
    {{- end }}
  annotations:
    pilothouse/artifacts: {{ $run.artifacts.url | default $run.artifacts.folder | toJson }}
    {{- with .Values.dwsSettings.maxRunDurationSeconds }}
    provreq.kueue.x-k8s.io/maxRunDurationSeconds: {{ int . | quote }}
    {{- end }}
spec:
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  # The exit codes are those of pilothouse_pod/formats/exit_codes.py. Any other failure restarts, up to maxRestarts.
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
