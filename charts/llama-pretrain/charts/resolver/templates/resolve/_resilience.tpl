{{/* run.resilience: deadlines, restarts, and how long a pod may take to stop. */}}
{{- define "pilothouse.resilience" -}}
{{- $run := .run }}{{ $given := .values.resilience }}{{ $workload := .values.workload -}}
{{- $r := dict "maxAttemptsWithoutProgress" ($given.maxAttemptsWithoutProgress | default 3 | int) -}}
{{- range $key := list "dnsTimeout" "startupTimeout" "stepTimeout" "saveTimeout" "stepTime" -}}
  {{- with include "pilothouse.seconds" (list $ (print "resilience." $key) (get $given $key)) | int }}{{ $_ := set $r (print $key "S") . }}{{ end -}}
{{- end -}}
{{- $_ := set $r "watchdog" (ternary $given.watchdog (ne $run.engine "custom") (kindIs "bool" $given.watchdog)) -}}
{{- $_ := set $r "timeLimitS" (include "pilothouse.seconds" (list . "workload.timeLimit" $workload.timeLimit) | int) -}}
{{- $_ := set $r "maxRestarts" (include "pilothouse.text" $workload.max_workload_restarts | default (eq $run.mode "train" | ternary 10 0) | int) -}}

{{- with include "pilothouse.seconds" (list . "resilience.stragglerReport" $given.stragglerReport) | int -}}
  {{- $_ := set $r "stragglerReportS" . -}}
  {{- if ne $run.engine "bridge" -}}
    {{- include "pilothouse.refuse" (list $ "resilience.stragglerReport is a feature of Megatron-Bridge, and the engine is {}; unset it" $run.engine) -}}
  {{- else if or $run.profile.nsys $run.profile.pytorch -}}
    {{- include "pilothouse.refuse" (list $ "resilience.stragglerReport and training.profile both need CUPTI, which serves one at a time; unset one") -}}
  {{- end -}}
{{- end -}}

{{- $_ := set .pod "likelyStepS" $r.stepTimeS -}}
{{- if not $r.stepTimeS -}}
  {{- $unknown := or (eq $run.engine "custom") (dig "model" "unsized" false $run) -}}
  {{- $seconds := ternary 60 5 $unknown -}}
  {{- if and $run.preset $run.platform.peakTflops (not $unknown) -}}
    {{- /* 6 FLOPs per active parameter and token, at a share of the BF16 peak that is below every published run's. */ -}}
    {{- $flops := mulf 6 $run.model.activeParams $run.globalBatchSize $run.sequenceLength -}}
    {{- $rate := mulf $run.gpus $run.platform.peakTflops.bf16 1e12 (empty $run.model.experts | ternary 0.4 0.1) -}}
    {{- $seconds = divf $flops $rate | ceil | int | max 1 -}}
    {{- /* The interval between saves needs the usual share: the median of NVIDIA's published runs. */ -}}
    {{- $shares := empty $run.model.experts | ternary (dict "bf1" 0.55 "fp8" 0.8 "nvf" 1.17) (dict "bf1" 0.22 "fp8" 0.33 "nvf" 0.33) -}}
    {{- /* Those of MoE models in FP8 had fused experts and a graph of the whole iteration, which train mode has not. */ -}}
    {{- if and $run.model.experts .pod.safeStart }}{{ $shares = dict "bf1" 0.22 "fp8" 0.26 "nvf" 0.26 }}{{ end -}}
    {{- $_ := set .pod "likelyStepS" (divf $flops $run.gpus $run.platform.peakTflops.bf16 1e12 (get $shares (trunc 3 $run.precision) | default $shares.bf1) | maxf 0.01) -}}
  {{- end -}}
  {{- $_ := set .pod "likelyStepS" (.pod.likelyStepS | default $seconds) -}}
  {{- $_ := set $r "stepTimeS" $seconds -}}
{{- end -}}

{{- /* A signal that just misses the end of one step is acted on after the next, and after a validation that is due, whose
batches take under half a step each. Then come the save and the last upload. */ -}}
{{- $validating := dig "validation" "batches" 0 $run | mul $r.stepTimeS | add1 -}}
{{- $saves := or (eq $run.mode "train") (hasKey .settings "checkpoint.folder") (hasKey .settings "checkpoint.interval") -}}
{{- $_ := set .pod "saves" $saves -}}
{{- $_ := set $r "shutdownS" (ternary (add (mul 2 $r.stepTimeS) (div $validating 2) ($r.saveTimeoutS | default 900)) 20 $saves) -}}
{{- $_ := set $r "graceS" (add $r.shutdownS 40) -}}
{{- with .values.terminationGracePeriodSeconds -}}
  {{- if and $saves (lt (int .) (int $r.graceS)) -}}
    {{- include "pilothouse.notice" (list $ "terminationGracePeriodSeconds={} may cut off the save on preemption, for which {} s are estimated" . $r.graceS) -}}
  {{- end -}}
  {{- $_ := set $r "graceS" (int .) }}{{ $_ := set $r "shutdownS" (max (sub (int .) 40) (div (int .) 2) 1) -}}
{{- end -}}
{{- $_ := set $run "resilience" $r -}}
{{- $_ := set $run "checkMaskedFailure" (ne (toString .values.checks.maskedFailure) "false") -}}
{{- range $check, $field := dict "artifacts" "checkArtifacts" "settings" "checkSettings" "earlyStop" "checkEarlyStop" -}}
  {{- if eq (get $.values.checks $check | toString) "false" }}{{ $_ := set $run $field false }}{{ end -}}
{{- end -}}
{{- $_ := set $run "checkHardware" (and (not $run.embedded) (ne (toString .values.checks.hardware) "false")) -}}
{{- end -}}
