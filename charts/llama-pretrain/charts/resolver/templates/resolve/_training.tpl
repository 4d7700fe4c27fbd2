{{/* The effective layout, batch and schedule: the user's settings over the preset's. */}}
{{- define "pilothouse.training" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $preset := $run.preset | default (dict "tp" 1 "pp" 1 "cp" 1 "ep" 1 "vp" 0 "etp" 0) -}}
{{- $gbs := 0 -}}
{{- if eq $run.engine "smoke" -}}
  {{- $tiny := not $run.model.config -}}
  {{- $_ := merge $preset (ternary (dict "mbs" 2 "seq" 32) (dict "mbs" 1 "seq" (min 256 ($run.model.maxPositions | default 256))) $tiny) -}}
  {{- $step := mul ($s.microBatchSize | default $preset.mbs | int) $run.gpus -}}
  {{- $gbs = mul (div (add (ternary 15 1 $tiny) $step) $step) $step -}}
{{- else if $run.preset -}}
  {{- $gbs = div (mul $preset.gbs $run.gpus) $preset.gpus | max 1 -}}
  {{- if and (ne (int $run.gpus) $preset.gpus) (not $s.globalBatchSize) (not $preset.borrowed_from) -}}
    {{- include "pilothouse.notice" (list . "the global batch size is rescaled from {} on {} GPUs to {} on {}; set training.globalBatchSize to choose it" $preset.gbs $preset.gpus $gbs $run.gpus) -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $run "steps" ($s.steps | default (get (dict "smoke" 20 "custom" 0 "probe" 0) $run.engine | toString | default 50) | int) -}}
{{- $_ := set $run "logInterval" ($s.logInterval | default 1) -}}
{{- $_ := set $run "globalBatchSize" ($s.globalBatchSize | default $gbs | int) -}}
{{- $_ := set $run "microBatchSize" ($s.microBatchSize | default $preset.mbs | int) -}}
{{- $_ := set $run "sequenceLength" ($s.sequenceLength | default $preset.seq | int) -}}
{{- if hasKey $s "tokens" }}{{ include "pilothouse.tokens" . }}{{ end -}}
{{- if hasKey $s "seed" }}{{ $_ := set $run "seed" (int $s.seed) }}{{ end -}}
{{- with $s.schedule }}{{ $_ := set $run "schedule" . }}{{ end -}}
{{- if $s.trustRemoteCode }}{{ $_ := set $run "trustRemoteCode" true }}{{ end -}}
{{- if and (dig "model" "config" "" $run) $run.model.maxPositions (gt $run.sequenceLength (int $run.model.maxPositions)) -}}
  {{- include "pilothouse.notice" (list . "the sequence length of {} is above the model's max_position_embeddings of {}" $run.sequenceLength $run.model.maxPositions) -}}
{{- end -}}
{{- range $key := list "learningRate" "minLearningRate" "weightDecay" }}{{ if hasKey $s $key }}{{ $_ := set $run $key (get $s $key | float64) }}{{ end }}{{ end -}}
{{- if and (hasKey $run "learningRate") (gt (float64 $run.minLearningRate) (float64 $run.learningRate)) -}}
  {{- include "pilothouse.refuse" (list . "training.minLearningRate={} is above training.learningRate={}; lower it" $run.minLearningRate $run.learningRate) -}}
{{- end -}}
{{- if hasKey $s "warmupSteps" -}}
  {{- $_ := set $run "warmupSteps" (int $s.warmupSteps) -}}
  {{- if and $run.steps (ge $run.warmupSteps $run.steps) -}}
    {{- include "pilothouse.refuse" (list . "training.warmupSteps={} must be below training.steps={}" $run.warmupSteps $run.steps) -}}
  {{- end -}}
{{- end -}}
{{- range $key, $value := $s -}}
  {{- if and $run.model (hasPrefix "model." $key) }}{{ $_ := set $run.model (trimPrefix "model." $key) $value }}{{ end -}}
{{- end -}}

{{- $layout := dict -}}
{{- range $size := list "tp" "pp" "cp" "vp" "ep" "etp" -}}
  {{- $_ := set $layout $size (dig (print "parallelism." $size) (get $preset $size) $s | int) -}}
{{- end -}}
{{- if and (eq $layout.pp 1) (gt $layout.vp 1) (not (hasKey $s "parallelism.vp")) -}}
  {{- $_ := set $layout "vp" 1 -}}
  {{- include "pilothouse.notice" (list . "with pp=1 the preset's virtual pipeline stages are turned off") -}}
{{- end -}}
{{- $_ := set $layout "vp" (max $layout.vp 1) -}}
{{- $_ := set $layout "etp" ($layout.etp | default $layout.tp) -}}
{{- $_ := set $layout "sequence" (dig "parallelism.sequence" (gt $layout.tp 1) $s) -}}
{{- /* A layout string stays valid for as long as the number of stages, PP x VP, does. */ -}}
{{- $stages := mul $layout.pp $layout.vp -}}
{{- $split := ternary $preset.layout "" (eq $stages (mul $preset.pp (max $preset.vp 1))) | default (dig "model" "layouts" (toString $stages) "" $run) -}}
{{- $_ := set $layout "stages" (dig "parallelism.layout" $split $s | toString) -}}
{{- $_ := set $run "layout" $layout -}}

{{- $_ := set $run "entrypoint" ($s.entrypoint | default "") -}}
{{- $_ := set $run "dryRun" ($s.dryRun | default false) -}}
{{- end -}}

{{/* run.tokens, and the steps that they take. */}}
{{- define "pilothouse.tokens" -}}
{{- $run := .run }}{{ $given := .settings.tokens -}}
{{- $text := regexReplaceAll "[_ ]|,([0-9]{3})" (include "pilothouse.text" $given | lower) "${1}" -}}
{{- $unit := get (dict "k" 1e3 "m" 1e6 "b" 1e9 "t" 1e12) (trunc -1 $text) | default 1 -}}
{{- $tokens := regexMatch "^[0-9]{1,19}(\\.[0-9]{1,9})?(e\\+?[0-9]{1,2}|[kmbt])?$" $text | ternary (mulf (regexReplaceAll "[kmbt]$" $text "" | float64) $unit) 0.0 -}}
{{- $step := mul $run.globalBatchSize $run.sequenceLength -}}
{{- if or (lt $tokens 1.0) (gt $tokens 1e15) -}}
  {{- include "pilothouse.refuse" (list . "training.tokens={} is not a number of tokens up to 1000T; write 500M, 30B or 1.5T" $given) -}}
{{- else if .settings.steps -}}
  {{- include "pilothouse.refuse" (list . "training.tokens={} and training.steps={} both give the run's length; set one of them to null" $given .settings.steps) -}}
{{- else if not $step -}}
  {{- include "pilothouse.refuse" (list . "training.tokens needs training.globalBatchSize and training.sequenceLength on the custom engine; set both") -}}
{{- else if gt (divf $tokens $step) 1e9 -}}
  {{- include "pilothouse.refuse" (list . "training.tokens={} takes over a billion steps of {} tokens; raise training.globalBatchSize" $given $step) -}}
{{- else -}}
  {{- $_ := set $run "tokens" (int64 $tokens) }}{{ $_ := set $run "steps" (div (add $run.tokens $step -1) $step | int) -}}
{{- end -}}
{{- end -}}
