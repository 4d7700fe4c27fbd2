{{/* What Megatron-Bridge cannot apply, and run.configSource. */}}
{{- define "pilothouse.bridge" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $given := dict -}}
{{- range $run.arguments -}}
  {{- $parts := splitn "=" 2 . }}{{ $_ := set $given (trimAll "+ " $parts._0) ($parts._1 | default "" | trim | lower) -}}
{{- end -}}
{{- if .pod.unbuildable -}}
{{- else if and $run.preset.borrowed_from (or $run.entrypoint (eq (toString $s.configSource) "script")) -}}
  {{- include "pilothouse.refuse" (list . "run_script.py runs only NVIDIA's presets, and there is none for {} {} in {}; unset training.configSource and training.entrypoint" $run.model.name $run.task $run.precision) -}}
{{- else if or $run.preset.borrowed_from (eq ($s.configSource | default (and .pod.safeStart (not $run.entrypoint) | ternary "library" "script")) "library") -}}
  {{- include "pilothouse.bridgeLibrary" . -}}
{{- else -}}
  {{- include "pilothouse.bridgeScript" (list . $given) -}}
{{- end -}}

{{- $warmup := get $given "scheduler.lr_warmup_iters" }}{{ $name := "scheduler.lr_warmup_iters" -}}
{{- $decay := get $given "scheduler.lr_decay_iters" -}}
{{- if and $decay (not $warmup) }}{{ $warmup = toString $run.warmupSteps }}{{ $name = "training.warmupSteps" }}{{ end -}}
{{- $decay = $decay | default (toString $run.steps) -}}
{{- if and (regexMatch "^[0-9]+ [0-9]+$" (print $warmup " " $decay)) (ge (float64 $warmup) (float64 $decay)) -}}
  {{- include "pilothouse.problem" (list . "warm-up" "{}={} must be below the {} steps of the schedule; lower it" $name $warmup $decay) -}}
{{- end -}}
{{- if and (get $given "scheduler.lr_warmup_fraction" | float64) (or $run.warmupSteps (float64 $warmup)) -}}
  {{- include "pilothouse.refuse" (list . "scheduler.lr_warmup_fraction conflicts with a warm-up in steps; keep one of the two") -}}
{{- end -}}

{{- if and $run.tuning.fsdp (eq $run.mode "train") -}}
  {{- include "pilothouse.notice" (list . "a run with FSDP can never be exported, as the trainer's exporter cannot read its checkpoints") -}}
{{- end -}}
{{- if eq (get $given "dataset.reset_attention_mask") "true" -}}
  {{- include "pilothouse.refuse" (list . "the override dataset.reset_attention_mask=true would not take effect: the model's attention is causal, and reads no mask; remove it") -}}
{{- end -}}

{{- /* The pod looks into any other checkpoint, which an FSDP run may have written. */ -}}
{{- $pretrained := $run.checkpoint.pretrained -}}
{{- if and $run.tuning.fsdp (or (contains "/weights/bridge-" $pretrained) (and (or (ne $run.task "pretrain") (dig "finetune" "source" "" $run)) (not $pretrained))) -}}
  {{- include "pilothouse.refuse" (list . "FSDP loads only its own fsdp_dtensor checkpoints, and an import is torch_dist; {}" (ternary "choose a preset without FSDP, with another training.precision or training.variant" "unset training.fsdp" (not $s.fsdp))) -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT OVERRIDES). */}}
{{- define "pilothouse.bridgeScript" -}}
{{- $ctx := first . }}{{ $given := last . }}{{ $run := $ctx.run }}{{ $release := $ctx.pod.nemoRelease -}}
{{- if and $release (not (or $run.entrypoint $ctx.values.workload_launcher)) -}}
  {{- if lt $release "26.06" -}}
    {{- include "pilothouse.notice" (list $ctx "the presets and flags are those of the 26.06 image, and run_script.py in {} may reject them; use 26.06 or later, or training.engine=nemo2 for 25.09" $run.image) -}}
  {{- else if and $ctx.pod.presetGoneIn (ge $release $ctx.pod.presetGoneIn) -}}
    {{- include "pilothouse.refuse" (list $ctx "{} has no preset {} for {} in {}: NVIDIA dropped it in {}; use the 26.06.01 image, or another training.variant or training.precision with training.globalBatchSize={}" $run.image $run.preset.variant $run.model.name $run.precision $ctx.pod.presetGoneIn $run.globalBatchSize) -}}
  {{- end -}}
{{- end -}}

{{- if eq $run.mode "train" -}}
  {{- include "pilothouse.notice" (list $ctx "from run_script.py, train mode takes all of a benchmark's model and optimizer, and nobody has checked what they learn; unset training.configSource and training.entrypoint to start from the library's") -}}
{{- end -}}

{{- /* What utils/overrides.py puts back after it has applied the overrides. */ -}}
{{- if and (or (eq $run.tuning.graphs "full_iteration") (has "full_iteration" $run.tuning.graphScope)) (eq (get $given "rerun_state_machine.check_for_nan_in_loss") "true") -}}
  {{- include "pilothouse.refuse" (list $ctx "the override rerun_state_machine.check_for_nan_in_loss=true would not take effect: run_script.py turns it off under a CUDA graph of the whole iteration; set training.cudaGraphs=false") -}}
{{- end -}}
{{- if and $run.preset.fsdp (not $run.tuning.fsdp) -}}
  {{- include "pilothouse.cannotRun" (list $ctx "this preset is built on FSDP, which run_script.py cannot switch off; choose another training.variant or training.precision, or training.configSource=library") -}}
{{- end -}}
{{- end -}}

{{- define "pilothouse.bridgeLibrary" -}}
{{- $run := .run -}}
{{- $_ := set $run "configSource" "library" -}}
{{- if $run.entrypoint -}}
  {{- include "pilothouse.refuse" (list . "training.configSource=library runs no script, and training.entrypoint names one; unset one of the two") -}}
{{- end -}}
{{- range $run.arguments -}}
  {{- if and (hasPrefix "--" .) (not (and $run.model.optimizer (hasPrefix "--optimizer_type" .))) -}}
    {{- include "pilothouse.refuse" (list $ "workload.arguments has {}, a flag of run_script.py, which this run does not start from; write overrides as key=value, or set training.configSource=script" .) -}}
  {{- end -}}
{{- end -}}
{{- if not (or .pod.safeStart $run.preset.borrowed_from) -}}
  {{- include "pilothouse.notice" (list . "training.configSource=library keeps the preset's layout but not all of NVIDIA's tuning, so expect less than the published speed") -}}
{{- end -}}
{{- end -}}
