{{/* settings: what the user set under `training`, then what the overrides in the arguments set. */}}
{{- define "pilothouse.settings" -}}
{{- $training := .values.training -}}
{{- $_ := merge .run (dict "engine" ($training.engine | default "bridge") "mode" ($training.mode | default "benchmark") "task" ($training.task | default "pretrain")) -}}
{{- if .values.trial }}{{ $_ := set .run "trial" true }}{{ end -}}
{{- $_ := set .pod "safeStart" (or (eq .run.mode "train") (not (empty .values.trial))) -}}
{{- range $key, $value := omit $training "engine" "mode" "task" -}}
  {{- $group := kindIs "map" $value -}}
  {{- range $child, $leaf := ternary $value (dict "" $value) $group -}}
    {{- if include "pilothouse.text" $leaf }}{{ $_ := set $.settings (print $key (ternary "." "" $group) $child) $leaf }}{{ end -}}
  {{- end -}}
{{- end -}}

{{- $arguments := list -}}
{{- range concat (.values.workload.defaultArguments | default list) (.values.workload.arguments | default list) -}}
  {{- include "pilothouse.exactNumber" (list $ "one of workload.arguments" .) -}}
  {{- if not (kindIs "invalid" .) }}{{ $arguments = append $arguments (include "pilothouse.text" .) }}{{ end -}}
{{- end -}}
{{- if eq .run.engine "probe" }}{{ include "pilothouse.nothingToTrain" (list . $arguments) }}{{ $arguments = list }}{{ end -}}
{{- $_ := set .run "arguments" $arguments -}}
{{- $_ := set .run "overridden" dict -}}
{{- if and $arguments (ne .run.engine "custom") -}}
  {{- $rules := get (.root.Files.Get "data/overrides.yaml" | fromYaml) .run.engine -}}
  {{- $afterFlag := false -}}
  {{- range $arguments -}}
    {{- if and (hasPrefix "-" .) (not (regexMatch "^-[0-9.]+$" .)) -}}
      {{- include "pilothouse.flag" (list $ $rules (splitList "=" . | first)) -}}
    {{- else if contains "=" . -}}
      {{- include "pilothouse.override" (list $ $rules .) -}}
    {{- else if not $afterFlag -}}
      {{- include "pilothouse.notice" (list $ "the argument \"{}\" is not key=value; it is passed on as it is, and the trainer may reject it" .) -}}
    {{- end -}}
    {{- $afterFlag = hasPrefix "-" . -}}
  {{- end -}}
{{- end -}}
{{- $_ := set .run "asked" (keys .settings | sortAlpha) -}}
{{- end -}}

{{/* Takes (list CONTEXT RULES FLAG). */}}
{{- define "pilothouse.flag" -}}
{{- $ctx := index . 0 }}{{ $rules := index . 1 }}{{ $flag := index . 2 -}}
{{- $advice := "" -}}
{{- range $instead, $flags := $rules.replacedFlags -}}
  {{- if splitList " " $flags | has $flag }}{{ $advice = print "use " $instead }}{{ end -}}
{{- end -}}
{{- if $rules.inertFlags | default "" | splitList " " | has $flag -}}
  {{- $advice = "run_script.py accepts it, but it does nothing outside NVIDIA's Slurm launcher; remove it" -}}
{{- else if not (or $advice $ctx.settings.entrypoint ($rules.passedFlags | default "" | splitList " " | has $flag)) -}}
  {{- $advice = print "the " $ctx.run.engine " engine has no such flag; write an override as key=value" -}}
{{- end -}}
{{- if $advice }}{{ include "pilothouse.refuse" (list $ctx "workload.arguments has the flag {}: {}" $flag $advice) }}{{ end -}}
{{- end -}}

{{/* Takes (list CONTEXT RULES WORD). */}}
{{- define "pilothouse.override" -}}
{{- $ctx := index . 0 }}{{ $rules := index . 1 -}}
{{- $parts := splitn "=" 2 (index . 2) -}}
{{- $key := trimAll "+~ " $parts._0 -}}
{{- $setting := get $rules.sets $key -}}
{{- if and $rules.only (not (has $key $rules.only)) -}}
  {{- include "pilothouse.refuse" (list $ctx "the {} engine has no setting {}; it takes {}" $ctx.run.engine $key (join ", " $rules.only)) -}}
{{- else if $setting -}}
  {{- include "pilothouse.overrideValue" (list $ctx $key $setting $parts._1) -}}
{{- else -}}
  {{- $reasons := list -}}
  {{- /* Patterns come in sorted order, which puts the catch-alls that start with ^( first. */ -}}
  {{- range $pattern, $reason := $rules.refuses }}{{ if regexMatch $pattern $key }}{{ $reasons = append $reasons $reason }}{{ end }}{{ end -}}
  {{- if $reasons -}}
    {{- include "pilothouse.refuse" (list $ctx "the override {} would not take effect: {}" $key (last $reasons)) -}}
  {{- else if and $rules.sections (not (has (splitList "." $key | first) $rules.sections)) -}}
    {{- include "pilothouse.notice" (list $ctx "the override {} is in no section that Megatron-Bridge is known to have, so the trainer may reject it" $key) -}}
  {{- else if and (hasPrefix "+" $parts._0) (not (hasPrefix "env_vars." $key)) $rules.sections -}}
    {{- include "pilothouse.notice" (list $ctx "with + Megatron-Bridge accepts {} even if it is misspelt; drop the + to have it checked" $key) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT KEY SETTING TEXT) and stores TEXT as the type that SETTING has. */}}
{{- define "pilothouse.overrideValue" -}}
{{- $ctx := index . 0 }}{{ $key := index . 1 }}{{ $setting := index . 2 -}}
{{- $text := index . 3 | trim | trimAll "'\"" -}}
{{- $null := has (lower $text) (list "null" "none") -}}
{{- $off := dict "parallelism.vp" 1 "recompute.layers" 0 "offloadLayers" 0 "recompute.modules" list "cudaGraphScope" list "cudaGraphs" "none" "moe.dispatcher" "alltoall" "parallelism.etp" 0 "parallelism.layout" "" "checkpoint.loadFrom" "" "checkpoint.pretrained" "" "checkpoint.step" 0 -}}
{{- $value := $text }}{{ $rule := "" -}}
{{- if and $null (hasKey $off $setting) -}}
  {{- $value = get $off $setting -}}
  {{- if and (eq $text "None") (eq $ctx.run.engine "bridge") }}{{ $rule = "null, because Hydra reads None as text" }}{{ end -}}
{{- else if has $setting (list "parallelism.sequence" "fsdp" "userBuffers" "sharp" "moe.overlap" "checkpoint.async") -}}
  {{- $value = eq (lower $text) "true" -}}
  {{- if not (has (lower $text) (list "true" "false")) }}{{ $rule = "true or false" }}{{ end -}}
{{- else if has $setting (list "checkpoint.folder" "checkpoint.loadFrom" "checkpoint.pretrained") -}}
  {{- if not (or (hasPrefix "/" $text) (hasPrefix "${ARTIFACT_DIR}" $text)) }}{{ $rule = "an absolute path" }}{{ end -}}
{{- else if not (has $setting (list "parallelism.layout" "cudaGraphs" "cudaGraphScope" "recompute.modules" "moe.dispatcher")) -}}
  {{- $value = int $text -}}
  {{- $least := get (dict "recompute.layers" "|0" "offloadLayers" "|0" "validation.interval" "|0" "validation.batches" "|0" "checkpoint.keep" "|-1") $setting -}}
  {{- if not (regexMatch (print "^([1-9][0-9]{0,8}" $least ")$") $text) }}{{ $rule = "a plain whole number above 0, which the chart checks before any GPU is taken" }}{{ end -}}
{{- end -}}
{{- if $rule -}}
  {{- include "pilothouse.refuse" (list $ctx "the override {}={} must be {}" $key $text $rule) -}}
{{- else -}}
  {{- $before := include "pilothouse.text" (get $ctx.settings $setting) -}}
  {{- if and $before (ne $before (include "pilothouse.text" $value)) -}}
    {{- include "pilothouse.notice" (list $ctx "the override {}={} replaces the earlier value {}" $key $text $before) -}}
  {{- end -}}
  {{- $_ := set $ctx.settings $setting $value -}}
  {{- $_ := set $ctx.run.overridden $key $setting -}}
{{- end -}}
{{- end -}}
