{{/* run.resilience: deadlines, restarts, and how long a pod may take to stop. */}}
{{- define "pilothouse.deadlines" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $workload := .values.workload -}}
{{- range $section, $keys := dict "resilience" "dnsTimeout startupTimeout stepTimeout saveTimeout stepTime stragglerReport" "probe" "timeout burnIn" -}}
  {{- $durations := dict -}}
  {{- range $key := splitList " " $keys -}}
    {{- with include "pilothouse.seconds" (list $ (print $section "." $key) (get (get $.values $section) $key)) | int }}{{ $_ := set $durations $key . }}{{ end -}}
  {{- end -}}
  {{- $_ := set $.allocation $section $durations -}}
{{- end -}}
{{- $r := dict -}}
{{- range $key, $seconds := omit .allocation.resilience "stragglerReport" }}{{ $_ := set $r (print $key "S") $seconds }}{{ end -}}
{{- $_ := set $r "timeLimitS" (include "pilothouse.seconds" (list . "workload.timeLimit" $workload.timeLimit) | int) -}}
{{- $_ := set $r "maxRestarts" (include "pilothouse.text" $workload.max_workload_restarts | default (eq $run.mode "train" | ternary 1000000 0) | int) -}}
{{- $_ := set $r "stepTimeS" ($r.stepTimeS | default (include "pilothouse.slowestStepS" . | int)) -}}
{{- $_ := set .pod "logInterval" ($s.logInterval | default 1) -}}

{{- /* A signal that just misses the end of one step is acted on after the next, and after a validation that is due, whose
batches take under half a step each. Then come the save and the last upload. */ -}}
{{- $validating := include "pilothouse.validationBatches" . | int | mul $r.stepTimeS | add1 -}}
{{- $saves := or (eq $run.mode "train") (hasKey $s "checkpoint.folder") (hasKey $s "checkpoint.interval") -}}
{{- $_ := set .pod "saves" $saves -}}
{{- if not (or $saves .values.training.mode (eq $run.engine "custom")) }}{{ include "pilothouse.unsavedTraining" . }}{{ end -}}
{{- $_ := set $r "shutdownS" (ternary (add (mul 2 $r.stepTimeS) (div $validating 2) ($r.saveTimeoutS | default 900)) 20 $saves) -}}
{{- $_ := set $r "graceS" (add $r.shutdownS 40) -}}
{{- /* An upgrade cannot change the pods. Their grace period will do if it is a little short, unless a save is now to take longer. */ -}}
{{- with and (not .values.terminationGracePeriodSeconds) (include "pilothouse.installed" .root | fromJson | dig "run" "resilience" dict) -}}
  {{- if ge (mul .graceS 5) (mul $r.graceS (le (int $r.saveTimeoutS) (int .saveTimeoutS) | ternary 4 5)) }}{{ $_ := set $r "graceS" (int .graceS) }}{{ $_ := set $r "shutdownS" (int .shutdownS) }}{{ end -}}
{{- end -}}
{{- with .values.terminationGracePeriodSeconds -}}
  {{- if and $saves (lt (int .) (int $r.graceS)) -}}
    {{- include "pilothouse.notice" (list $ "terminationGracePeriodSeconds={} may cut off the save on preemption, for which {} s are estimated" . $r.graceS) -}}
  {{- end -}}
  {{- $_ := set $r "graceS" (int .) }}{{ $_ := set $r "shutdownS" (max (sub (int .) 40) (div (int .) 2) 1) -}}
{{- end -}}
{{- $_ := set $run "resilience" $r -}}
{{- end -}}

{{/* 6 FLOPs per active parameter and token, at a share of the BF16 peak that is below every published run's. */}}
{{- define "pilothouse.slowestStepS" -}}
{{- $run := .run -}}
{{- if or (eq $run.engine "custom") (dig "model" "unsized" false $run) -}}
  60
{{- else if and $run.preset $run.platform.peakTflops -}}
  {{- $rate := mulf $run.gpus $run.platform.peakTflops.bf16 1e12 (empty $run.model.experts | ternary 0.4 0.1) -}}
  {{- divf (mulf 6 $run.model.activeParams .sizes.gbs .sizes.seq) $rate | ceil | int | max 1 -}}
{{- else -}}
  5
{{- end -}}
{{- end -}}

{{/* The batches of one validation, as `resolve()` will count them. It also refuses tokens that are no number. */}}
{{- define "pilothouse.validationBatches" -}}
{{- $s := .settings -}}
{{- $asked := or (get $s "validation.paths") (get $s "validation.sets") (hasKey $s "validation.interval") (hasKey $s "validation.batches") -}}
{{- $realData := or (get $s "data.paths") (get $s "data.raw") (ne .run.task "pretrain") -}}
{{- $steps := int $s.steps }}{{ $tokens := regexReplaceAll "[_ ,]" (include "pilothouse.text" $s.tokens | lower) "" -}}
{{- with regexFind "^[0-9]{1,19}(\\.[0-9]{1,9})?(e\\+?[0-9]{1,2})?" $tokens -}}
  {{- $unit := get (dict "k" 1e3 "m" 1e6 "b" 1e9 "t" 1e12) (trunc -1 $tokens) | default 1 -}}
  {{- $steps = divf (mulf . $unit) (mul $.sizes.gbs $.sizes.seq | max 1) | minf 1e9 | ceil | int -}}
{{- end -}}
{{- /* Only `resolve()` can count these steps. */ -}}
{{- if or $s.epochs (and .allocation.derivesBatch (not $s.steps)) }}{{ $steps = 1000000 }}{{ end -}}
{{- $interval := dig "validation.interval" (div $steps 10 | max 1) $s | int -}}
{{- if and $interval (ne .run.engine "custom") (or $asked (and $realData (eq .run.mode "train"))) -}}
  {{- $usual := div $interval 50 | min 10 | max 1 -}}
  {{- /* DPO validates on 500 pairs. */ -}}
  {{- if eq .run.task "dpo" }}{{ $usual = divf 1000 (max .sizes.gbs 1) | ceil | int }}{{ end -}}
  {{- dig "validation.batches" $usual $s | int -}}
{{- end -}}
{{- end -}}
