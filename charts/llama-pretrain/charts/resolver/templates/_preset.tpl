{{/* run.model, run.precision and run.preset. The custom engine has a model only if one is named, for reports. */}}
{{- define "pilothouse.preset" -}}
{{- $engine := .run.engine -}}
{{- $defaults := get (dict "bridge" (list "llama31_405b" "fp8_mx") "nemo2" (list "llama31_405b" "bf16") "smoke" (list "tiny_llama" "fp32") "custom" (list "" "") "probe" (list "" "")) $engine -}}
{{- if and .settings.modelConfig (eq $engine "bridge") }}{{ $defaults = list "" "bf16" }}{{ end -}}

{{- if and (eq .run.task "dpo") (has $engine (list "nemo2" "smoke")) -}}
  {{- include "pilothouse.refuse" (list . "the {} engine does not support training.task=dpo; use the bridge engine" $engine) -}}
{{- else if and (eq .run.task "dpo") (eq $engine "bridge") -}}
  {{- $defaults = list (first $defaults) "bf16" -}}
{{- end -}}

{{- with .settings.precision | default (last $defaults) -}}
  {{- $names := dict "bf16" "bf16" "bfloat16" "bf16" "fp32" "fp32" "fp8mx" "fp8_mx" "mxfp8" "fp8_mx" "fp8cs" "fp8_cs" "fp8sc" "fp8_sc" "fp8ss" "fp8_sc" "fp8ds" "fp8_ds" "nvfp4" "nvfp4" "fp4" "nvfp4" -}}
  {{- $_ := set $.run "precision" (get $names (include "pilothouse.bare" .)) -}}
  {{- if not $.run.precision -}}
    {{- include "pilothouse.refuse" (list $ "training.precision={} names no precision recipe; use bf16, fp8_mx, fp8_cs, fp8_sc, nvfp4, or fp8_ds on the nemo2 engine" .) -}}
  {{- else if and (eq $.run.task "dpo") (eq $engine "bridge") (ne $.run.precision "bf16") -}}
    {{- include "pilothouse.refuse" (list $ "training.task=dpo learns from small changes of a whole answer's probability, which the rounding of {} may drown; set training.precision=bf16" $.run.precision) -}}
  {{- end -}}
{{- end -}}

{{- if and (kindIs "string" .values.training.modelConfig) (not .settings.modelConfig) -}}
  {{- include "pilothouse.refuse" (list . "training.modelConfig is empty; give the model's config.json with --set-file, or null for none") -}}
{{- else if and .settings.modelConfig (eq $engine "nemo2") -}}
  {{- include "pilothouse.refuse" (list . "the nemo2 engine builds only its own recipes, and not training.modelConfig; use the bridge engine, or training.model") -}}
{{- else if .settings.modelConfig -}}
  {{- include "pilothouse.ownModel" . -}}
{{- else if and .settings.weights (not .settings.model) (ne $engine "custom") -}}
  {{- include "pilothouse.refuse" (list . "training.weights={} does not say which model to build; add --set-file training.modelConfig=config.json, or use the command's --model" .settings.weights) -}}
{{- end -}}
{{- with empty .settings.modelConfig | ternary (.settings.model | default (first $defaults)) "" -}}
  {{- $table := $.root.Subcharts.resolver.Files.Get "data/models.yaml" | fromYaml -}}
  {{- $wanted := include "pilothouse.bare" . -}}
  {{- range $name, $row := $table -}}
    {{- if eq $wanted (replace "_" "" $name) }}{{ $_ := set $.run "model" (set $row "name" $name) }}{{ end -}}
  {{- end -}}
  {{- if not $.run.model -}}
    {{- include "pilothouse.refuse" (list $ "training.model={} is not a known model; use one of {}, or give its config.json in training.modelConfig (the command's --model does that)" . (keys $table | sortAlpha | join ", ")) -}}
  {{- end -}}
{{- end -}}

{{- if and (not .errors) (has $engine (list "bridge" "nemo2")) }}{{ include "pilothouse.presetRow" . }}{{ end -}}
{{- end -}}

{{- define "pilothouse.presetRow" -}}
{{- $run := .run -}}
{{- $table := .root.Subcharts.resolver.Files.Get (printf "data/presets-%s.csv" $run.engine) -}}
{{- /* NeMo 2 has one preset for all its FP8 recipes. */ -}}
{{- $precision := ternary "fp8" $run.precision (and (eq $run.engine "nemo2") (hasPrefix "fp8" $run.precision)) -}}
{{- /* Train mode has a layout of its own where NVIDIA's does not suit it. The first row of a variant counts. */ -}}
{{- $asPublished := or .settings.fsdp .settings.entrypoint (eq (toString .settings.configSource) "script") -}}
{{- if and .pod.safeStart (not $asPublished) -}}
  {{- $table = print (.root.Subcharts.resolver.Files.Get (printf "data/presets-%s-train.csv" $run.engine)) (splitn "\n" 2 $table)._1 -}}
{{- end -}}
{{- $rows := dict -}}
{{- /* Splitting on the row's first cells is much quicker than a regular expression over the table. */ -}}
{{- range splitList (printf "\n%s,%s,%s,%s," $run.model.name $run.task $run.platform.gpu $precision) $table | rest -}}
  {{- $cells := (splitn "\n" 2 .)._0 | splitList "," -}}
  {{- if not (hasKey $rows (first $cells)) }}{{ $_ := set $rows (first $cells) $cells }}{{ end -}}
{{- end -}}
{{- $cells := get $rows "v2" | default (get $rows "v1") | default (get $rows "") -}}
{{- with .settings.variant }}{{ $cells = get $rows (include "pilothouse.text" . | lower) }}{{ end -}}
{{- if $cells -}}
  {{- $preset := dict }}{{ include "pilothouse.presetCells" (list $table $cells $preset) -}}
  {{- $_ := set $run "preset" (omit $preset "gone_in" "replaces") -}}
  {{- $_ := set .allocation "presetGoneIn" $preset.gone_in -}}
  {{- if $preset.replaces -}}
    {{- include "pilothouse.notice" (list . "in train mode NVIDIA's preset {}, so the planner has chosen the layout and tuning" $preset.replaces) -}}
  {{- else if not $preset.published -}}
    {{- include "pilothouse.notice" (list . "NVIDIA has published no layout for {} {} on {} in {}; this one is adapted from the nearest and has not been run" $run.model.name $run.task $run.platform.gpuName $run.precision) -}}
  {{- end -}}
{{- else -}}
  {{- include "pilothouse.borrowPreset" (list . $table $precision) -}}
{{- end -}}
{{- if and $run.preset (dig "buildable" true .allocation) -}}
{{- else if and (eq $run.platform.name "local") (eq $run.engine "bridge") (has $run.precision (list "fp8_mx" "nvfp4")) -}}
  {{- include "pilothouse.refuse" (list . "platform local does not train in {}; set training.precision=bf16, or keep the cluster's platform and try a small copy of the run with `pilothouse rehearse`" $run.precision) -}}
{{- else if $run.model.config -}}
  {{- include "pilothouse.refuse" (list . "{}" (empty .settings.variant | ternary (printf "%s GPUs do not train in %s; set training.precision to bf16 or fp8_cs" $run.platform.gpuName $run.precision) "training.variant names one of NVIDIA's presets, and training.modelConfig has none; unset it")) -}}
{{- else -}}
  {{- $message := include "pilothouse.format" (list "the {} engine has no preset for {} {} on {} in {}{}. {}" $run.engine $run.model.name $run.task $run.platform.name $run.precision (ternary (print ", variant " .settings.variant) "" (hasKey .settings "variant")) (include "pilothouse.nearestPresets" (list . $table $precision))) -}}
  {{- /* That need not stop an estimate. */ -}}
  {{- if and .values.estimating $run.preset }}{{ include "pilothouse.problem" (list . "engine" "{}" $message) -}}
  {{- else }}{{ include "pilothouse.refuse" (list . "{}" $message) }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list TABLE CELLS PRESET), and puts a row's cells from the variant on into PRESET. */}}
{{- define "pilothouse.presetCells" -}}
{{- $columns := slice ((splitn "\n" 2 (first .))._0 | splitList ",") 4 -}}
{{- range $i, $cell := index . 1 -}}
  {{- $column := index $columns $i -}}
  {{- if has $column (list "fsdp" "a2a_overlap" "cutedsl" "user_buffers" "published") }}{{ $cell = eq $cell "1" -}}
  {{- else if has $column (list "graph_scope" "recompute_modules") }}{{ $cell = splitList ";" $cell | compact -}}
  {{- else if not (has $column (list "variant" "graphs" "dispatcher" "layout" "gone_in" "replaces")) }}{{ $cell = int $cell }}{{ end -}}
  {{- $_ := set (last $) $column $cell -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT TABLE PRECISION) and names the presets that need the fewest changes. */}}
{{- define "pilothouse.nearestPresets" -}}
{{- $ctx := index . 0 }}{{ $run := $ctx.run }}{{ $precision := index . 2 -}}
{{- $platforms := dict -}}
{{- range $name, $row := omit ($ctx.root.Subcharts.resolver.Files.Get "data/platforms.yaml" | fromYaml) "local" }}{{ $_ := set $platforms $row.gpu $name }}{{ end -}}
{{- $byDistance := dict -}}
{{- range regexFindAll (printf "(?m)^%s,.*" $run.model.name) (index . 1) -1 -}}
  {{- $cells := splitList "," . }}{{ $changes := list -}}
  {{- if ne (index $cells 1) $run.task }}{{ $changes = append $changes (print "training.task=" (index $cells 1)) }}{{ end -}}
  {{- if ne (index $cells 2) $run.platform.gpu }}{{ $changes = append $changes (print "platform=" (get $platforms (index $cells 2))) }}{{ end -}}
  {{- if ne (index $cells 3) $precision }}{{ $changes = append $changes (print "training.precision=" (regexReplaceAll "^fp8$" (index $cells 3) "fp8_cs")) }}{{ end -}}
  {{- if and $ctx.settings.variant (ne (index $cells 4) (toString $ctx.settings.variant)) }}{{ $changes = append $changes (print "training.variant=" (index $cells 4 | default "null")) }}{{ end -}}
  {{- $distance := len $changes | toString -}}
  {{- $_ := set $byDistance $distance (append (get $byDistance $distance | default list) (join " with " $changes)) -}}
{{- end -}}
{{- if $byDistance -}}
  The nearest that exist: {{ keys $byDistance | sortAlpha | first | get $byDistance | uniq | sortAlpha | reverse | join "; " -}}
{{- else -}}
  It has presets for {{ regexFindAll "(?m)^\\w+" (index . 1) -1 | rest | uniq | join ", " }}; try another training.engine, or the model's config.json
{{- end -}}
{{- end -}}
