{{/* The spec of one stage's JobSet, without `suspend`. Takes (list ROOT STAGE). */}}
{{- define "pilothouse.jobSetSpec" -}}
{{- $root := first . }}{{ $stage := last . }}{{ $run := $root.Values.resolved.run -}}
network:
  enableDNSHostnames: true
  publishNotReadyAddresses: true
# The exit codes are those of pilothouse_pod/records/exit_codes.py. Any other failure restarts, up to maxRestarts.
failurePolicy:
  maxRestarts: {{ int $run.resilience.maxRestarts }}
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
  - name: {{ $stage.name }}
    replicas: 1
    template:
      metadata:
        {{- include "pilothouse.marked" (list $root dict dict) | nindent 8 }}
      spec:
        completionMode: Indexed
        parallelism: {{ $stage.nodes }}
        completions: {{ if and $stage.trains $root.HasTrained }}0{{ else }}{{ $stage.nodes }}{{ end }}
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
          {{- $pod := include (eq $stage.name "evaluate" | ternary "pilothouse.evaluatorPod" "pilothouse.pod") (list $root $stage) }}
          {{- if and $stage.trains $root.HasTrained }}
            {{- /* Kueue refuses a request for slices that has no pods. */}}
            {{- $bare := fromYaml $pod }}{{ $_ := unset $bare.metadata "annotations" }}{{ $pod = toJson $bare | include "pilothouse.escaped" }}
          {{- end }}
          {{- $pod | nindent 10 }}
{{- end -}}
