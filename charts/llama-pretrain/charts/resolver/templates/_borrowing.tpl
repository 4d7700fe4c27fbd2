{{/* run.preset for a run that NVIDIA has none for. Takes (list CONTEXT TABLE PRECISION), and sets nothing if none will do. */}}
{{- define "pilothouse.borrowPreset" -}}
{{- $ctx := first . }}{{ $run := $ctx.run }}{{ $m := $run.model }}{{ $table := index . 1 }}{{ $precision := last . -}}
{{- $models := $ctx.root.Subcharts.resolver.Files.Get "data/models.yaml" | fromYaml -}}
{{- $tunes := ne $run.task "pretrain" }}{{ $pairs := eq $run.task "dpo" -}}
{{- $like := ternary (empty (get $ctx.settings "dpo.lora") | ternary "sft" "lora") $run.task $pairs -}}
{{- /* Megatron-Bridge's library builds a model from its Hugging Face config, and NeMo 2 only from a recipe of its own. */ -}}
{{- $buildable := or $m.config (and $m.hubRepo (not $m.optimizer) (ne $m.family "llama4")) -}}
{{- if eq $run.engine "nemo2" }}{{ $buildable = and (contains (print "\n" $m.name ",") $table) (or $m.hubRepo (not $tunes)) }}{{ end -}}
{{- $best := list }}{{ $least := 0.0 }}{{ $twin := false -}}
{{- $_ := set $ctx.allocation "buildable" (not (empty $buildable)) -}}
{{- if and (or $buildable $ctx.values.estimating) (not $ctx.settings.variant) (contains (printf ",%s,%s," $run.platform.gpu $precision) $table) -}}
  {{- range regexFindAll (printf "(?m)^\\w+,\\w+,%s,\\w+,(v1|v2|),.*" $run.platform.gpu) $table -1 -}}
    {{- $cells := splitList "," . }}{{ $other := get $models (first $cells) }}{{ $task := index $cells 1 -}}
    {{- $size := $m.totalParams | default 8e9 -}}
    {{- $ratio := maxf (divf $size $other.totalParams) (divf $other.totalParams $size) -}}
    {{- $distance := mulf $ratio (eq (empty $m.experts) (empty $other.experts) | ternary 1 1e6) (eq $task $like | ternary 1 (and $tunes (ne $task "pretrain") | ternary 3 30)) (eq (index $cells 3) $precision | ternary 1 1.1) -}}
    {{- if or (not $best) (lt $distance $least) -}}
      {{- $best = $cells }}{{ $least = $distance -}}
      {{- $twin = and (lt $ratio 1.01) (eq $other.family $m.family) (eq $task $run.task) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if $best -}}
  {{- $found := dict }}{{ include "pilothouse.presetCells" (list $table (slice $best 4) $found) -}}
  {{- $preset := dict "variant" "" "mbs" 1 "tp" 1 "pp" 1 "cp" 1 "vp" 0 "ep" 1 "etp" (empty $m.experts | ternary 0 1) "fsdp" false "graphs" "" "graph_scope" list "recompute_layers" 0 "recompute_modules" list "offload_layers" 0 "dispatcher" "" "a2a_overlap" false "cutedsl" false "user_buffers" false "layout" "" "published" false -}}
  {{- $_ := merge $preset (dict "gpus" (int $found.gpus) "gbs" (int $found.gbs) "seq" (min $found.seq ($m.maxPositions | default $found.seq) | int)) -}}
  {{- if and $tunes (eq (index $best 1) "pretrain") }}{{ $_ := set $preset "gbs" $preset.gpus }}{{ end -}}
  {{- if $pairs }}{{ $_ := set $preset "mbs" 2 }}{{ $_ := set $preset "gbs" (max $preset.gbs $preset.gpus | mul 2) }}{{ end -}}
  {{- $_ := set $preset "recompute_modules" (empty $m.qLoraRank | ternary (without $found.recompute_modules "mla_up_proj") $found.recompute_modules) -}}
  {{- /* Graphs and dispatchers have rules for a model's sizes that only a GPU can check, so they go to the same model alone. */ -}}
  {{- if $twin }}{{ range list "graphs" "graph_scope" "dispatcher" }}{{ $_ := set $preset . (get $found .) }}{{ end }}{{ end -}}
  {{- $_ := set $preset "borrowed_from" (printf "%s %s in %s" (first $best) (index $best 1) (index $best 3)) -}}
  {{- $_ := set $run "preset" $preset -}}
{{- end -}}
{{- if and $best (eq $run.platform.name "local") -}}
  {{- /* A cluster's sizes would be far too much for one machine. */ -}}
  {{- range $key, $value := dict "gpus" 1 "gbs" 2 "seq" (min 256 $run.preset.seq) "recompute_modules" list "graphs" "" "graph_scope" list "dispatcher" "" }}{{ $_ := set $run.preset $key $value }}{{ end -}}
{{- else if $best -}}
  {{- $preset := $run.preset -}}
  {{- include "pilothouse.notice" (list $ctx "NVIDIA has no preset for {} {} on {} in {}, so the defaults for GPUs, batch, length and {} come from the nearest, {}" $m.name $run.task $run.platform.gpuName $run.precision (ternary "tuning" "recomputation" $twin) $preset.borrowed_from) -}}
  {{- /* The command knows this refusal by the code at its end, and answers it with a layout. For that it estimates all phases at once. */ -}}
  {{- if and (not (and $ctx.values.estimating $ctx.values.phase)) (dig "finetune.train" true $ctx.settings) (not (pick $ctx.settings "parallelism.tp" "parallelism.pp" "parallelism.cp" "parallelism.ep")) -}}
    {{- include "pilothouse.refuse" (list $ctx "this run needs a layout, as {} has no preset for it; set training.parallelism.tp and .pp, with .ep for experts, or let `pilothouse plan` choose [needs-layout]" $m.name) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
