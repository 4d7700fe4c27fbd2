{{/* What NeMo 2.5 and Megatron Core 0.14 cannot apply, and what NVIDIA's scripts decide for a model. */}}
{{- define "pilothouse.nemo2" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $t := $run.tuning -}}
{{- $tunes := ne $run.task "pretrain" -}}
{{- include "pilothouse.nemo2Precision" . -}}
{{- include "pilothouse.nemo2Graphs" . -}}

{{- $reasons := dict -}}
{{- if $s.entrypoint }}{{ $_ := set $reasons "training.entrypoint" "it names Megatron-Bridge's run_script.py; unset it, or bring your own script with training.engine=custom" }}{{ end -}}
{{- if $s.configSource }}{{ $_ := set $reasons "training.configSource" "it always starts from NeMo's own recipe; unset it" }}{{ end -}}
{{- if get $s "checkpoint.async" }}{{ $_ := set $reasons "training.checkpoint.async" "its saves always block; unset it, or use the bridge engine" }}{{ end -}}
{{- if $run.checkpoint.skipSteps }}{{ $_ := set $reasons "training.checkpoint.skipSteps" "NeMo 2 cannot pass over a batch; unset it, or use the bridge engine" }}{{ end -}}
{{- if $t.a2aOverlap }}{{ $_ := set $reasons "training.moe.overlap" "NeMo 2 has no schedule for it; unset it, or use the bridge engine" }}{{ end -}}
{{- if eq $t.dispatcher "hybridep" -}}
  {{- $_ := set $reasons "training.moe.dispatcher=hybridep" "Megatron Core 0.14 has only alltoall and deepep" -}}
{{- else if and $t.dispatcher (ne $run.platform.generation "hopper") -}}
  {{- $_ := set $reasons "training.moe.dispatcher=deepep" "NeMo 2.5 supports DeepEP on Hopper, not on Blackwell; use alltoall" -}}
{{- end -}}
{{- if and $tunes (gt $run.layout.cp 1) -}}
  {{- $_ := set $reasons (print "cp=" $run.layout.cp " to a fine-tune") "NeMo 2.5 does not pad packed examples for context parallelism; use training.parallelism.cp=1" -}}
{{- end -}}
{{- if and $run.checkpoint.loadFrom (not $run.checkpoint.folder) -}}
  {{- $_ := set $reasons "training.checkpoint.loadFrom" "NeMo 2 resumes only when it also saves; set training.mode=train or training.checkpoint.interval, or use training.checkpoint.pretrained" -}}
{{- end -}}
{{- if and $t.fsdp (or $tunes $run.checkpoint.folder $run.checkpoint.pretrained) -}}
  {{- $_ := set $reasons "FSDP to a run that loads or saves checkpoints" "NeMo 2.5.0 lacks FSDP's checkpoint format; set training.fsdp=false, with training.parallelism that fits the model in memory" -}}
{{- end -}}
{{- if and $tunes (eq $run.model.family "deepseek") (not (or (get $s "finetune.source") $run.checkpoint.pretrained)) -}}
  {{- include "pilothouse.notice" (list . "{} holds FP8 weights, which NeMo's importer cannot read; set training.finetune.source to a BF16 copy" $run.finetune.source) -}}
{{- end -}}
{{- if and $s.weights (eq $run.model.family "gpt3") -}}
  {{- $_ := set $reasons (print "training.weights to " $run.model.name) "NeMo has no importer for it; give a NeMo checkpoint in training.checkpoint.pretrained" -}}
{{- end -}}
{{- if and (hasKey $run "seed") (eq (int $run.seed) 0) }}{{ $_ := set $reasons "training.seed=0" "NeMo takes only a seed above 0" }}{{ end -}}
{{- if $run.export }}{{ include "pilothouse.nemo2Export" (list $run $reasons) }}{{ end -}}
{{- range $what, $why := $reasons }}{{ include "pilothouse.refuse" (list $ "the nemo2 engine cannot apply {}: {}" $what $why) }}{{ end -}}

{{- /* NeMo's fine-tuning recipes leave out the multi-token-prediction layer. */ -}}
{{- if and $tunes $run.model.mtpLayers -}}
  {{- $_ := set $run.model "mtpLayers" 0 }}{{ $_ := set $run.layout "stages" (replace "m" "" $run.layout.stages) -}}
{{- end -}}
{{- range $run.arguments -}}
  {{- if not (regexMatch "^[+ ]*(trainer|model|data|optim|log|resume|peft|tokenizer)(\\.\\w+|\\[\\d+\\])* *=" .) -}}
    {{- include "pilothouse.refuse" (list $ "workload.arguments has \"{}\"; the nemo2 engine takes key=value, where the key starts with trainer, model, data, optim, log, resume or peft" .) -}}
  {{- else if and (regexMatch "^[+ ]*peft\\b" .) (ne $run.task "lora") -}}
    {{- include "pilothouse.refuse" (list $ "the override {} is for an adapter; set training.task=lora" .) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{- define "pilothouse.nemo2Precision" -}}
{{- $run := .run -}}
{{- if and (eq $run.model.family "llama4") (ne $run.task "pretrain") (has $run.precision (list "fp8_cs" "fp8_mx" "fp8_sc")) -}}
  {{- include "pilothouse.notice" (list . "NVIDIA's script fine-tunes Llama 4 with delayed scaling whatever FP8 recipe is asked for, so {} becomes fp8_ds" $run.precision) -}}
  {{- $_ := set $run "precision" "fp8_ds" -}}
{{- else if and (eq $run.precision "fp8_mx") (eq $run.platform.generation "hopper") -}}
  {{- include "pilothouse.refuse" (list . "fp8_mx needs Blackwell GPUs, and {} has {}; use fp8_cs, fp8_ds or fp8_sc" $run.platform.name $run.platform.gpuName) -}}
{{- end -}}
{{- end -}}

{{- define "pilothouse.nemo2Graphs" -}}
{{- $s := .settings }}{{ $t := .run.tuning -}}
{{- if or (eq $t.graphs "transformer_engine") (without $t.graphScope "full_iteration") -}}
  {{- include "pilothouse.refuse" (list . "the nemo2 engine captures whole layers or the whole iteration; use training.cudaGraphs=true or full_iteration, and unset training.cudaGraphScope") -}}
{{- else if and $t.graphs (or $t.recomputeLayers $t.recomputeModules $t.offloadLayers) -}}
  {{- $why := "Megatron Core 0.14 allows no CUDA graphs with recomputation or offload" -}}
  {{- if $s.cudaGraphs -}}
    {{- include "pilothouse.refuse" (list . "{}; turn off training.cudaGraphs, or training.recompute and training.offloadLayers" $why) -}}
  {{- else -}}
    {{- $_ := set $t "graphs" "" }}{{ $_ := set $t "graphScope" list -}}
    {{- include "pilothouse.notice" (list . "{}, so the preset's CUDA graphs are turned off" $why) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Adds to the reasons. NeMo's exporter for DeepSeek builds the model from the Hub's code, and not from the checkpoint. */}}
{{- define "pilothouse.nemo2Export" -}}
{{- $run := first . }}{{ $reasons := last . }}{{ $family := $run.model.family -}}
{{- if not (has $family (list "llama" "llama4" "mixtral" "qwen")) -}}
  {{- $_ := set $reasons (print "an export to " $run.model.name) "it exports Llama 3 and 4, Mixtral and Qwen 3; turn training.export off" -}}
{{- else if and (eq $run.task "lora") (not $run.export.merge) (not (hasPrefix "llama" $family)) -}}
  {{- $_ := set $reasons (print "the export of an adapter to " $run.model.name) "NeMo 2.5 writes PEFT adapters only for Llama; set training.export.merge=true" -}}
{{- end -}}
{{- range $run.arguments -}}
  {{- if and $run.model.experts (regexMatch "^[+ ]*peft\\.target_modules\\b.*linear_fc" .) -}}
    {{- $_ := set $reasons (print "an export with " .) "NeMo 2.5 can neither export nor merge adapters on experts; keep to linear_qkv and linear_proj" -}}
  {{- end -}}
{{- end -}}
{{- end -}}
