{{/* The effective layout, batch and schedule: the user's settings over the preset's. */}}
{{- define "pilothouse.training" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $preset := $run.preset | default (dict "tp" 1 "pp" 1 "cp" 1 "ep" 1 "vp" 0 "etp" 0) -}}
{{- $gbs := 0 -}}
{{- if eq $run.engine "smoke" -}}
  {{- $_ := merge $preset (dict "mbs" 2 "seq" 32) -}}
  {{- $step := mul ($s.microBatchSize | default 2 | int) $run.gpus -}}
  {{- $gbs = mul (div (add 15 $step) $step) $step -}}
{{- else if $run.preset -}}
  {{- $gbs = div (mul $preset.gbs $run.gpus) $preset.gpus | max 1 -}}
  {{- if and (ne (int $run.gpus) $preset.gpus) (not $s.globalBatchSize) -}}
    {{- include "pilothouse.notice" (list . "the global batch size is rescaled from {} on {} GPUs to {} on {}; set training.globalBatchSize to choose it" $preset.gbs $preset.gpus $gbs $run.gpus) -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $run "steps" ($s.steps | default (get (dict "smoke" 20 "custom" 0) $run.engine | toString | default 50) | int) -}}
{{- $_ := set $run "logInterval" ($s.logInterval | default 1) -}}
{{- $_ := set $run "globalBatchSize" ($s.globalBatchSize | default $gbs | int) -}}
{{- $_ := set $run "microBatchSize" ($s.microBatchSize | default $preset.mbs | int) -}}
{{- $_ := set $run "sequenceLength" ($s.sequenceLength | default $preset.seq | int) -}}
{{- range $key := list "learningRate" "minLearningRate" }}{{ if hasKey $s $key }}{{ $_ := set $run $key (get $s $key | float64) }}{{ end }}{{ end -}}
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
