{{/* The effective layout, batch and outputs: the user's settings over the preset's. */}}
{{- define "pilothouse.training" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $images := dict "nemo2" "25.09" -}}
{{- $_ := set $run "image" (include "pilothouse.text" .values.workload.image | trim | default (print "nvcr.io/nvidia/nemo:" (get $images $run.engine | default .root.Chart.AppVersion))) -}}
{{- if regexMatch "\\s" $run.image }}{{ include "pilothouse.refuse" (list . "workload.image=\"{}\" has a space in it; write REGISTRY/NAME:TAG" $run.image) }}{{ end -}}
{{- $_ := set .pod "nemoRelease" (regexFind "/nvidia/nemo:[0-9]{2}\\.[0-9]{2}" $run.image | trimPrefix "/nvidia/nemo:") -}}
{{- range $kind := list "limits" "requests" -}}
  {{- if dig $kind "nvidia.com/gpu" nil ($.values.workload.resources | default dict) -}}
    {{- include "pilothouse.refuse" (list $ "workload.resources.{} sets nvidia.com/gpu, which the chart derives; use workload.gpus" $kind) -}}
  {{- end -}}
{{- end -}}
{{- include "pilothouse.unsupported" . -}}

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
{{- include "pilothouse.outputs" . -}}
{{- end -}}

{{/* run.profile, run.tensorboard and run.wandb. */}}
{{- define "pilothouse.outputs" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $profile := dict "startStep" (dig "profile.startStep" 5 $s | int) "ranks" list -}}
{{- $_ := set $profile "endStep" (dig "profile.endStep" (add1 $profile.startStep) $s | int) -}}
{{- range $kind := list "nsys" "pytorch" "memory" }}{{ $_ := set $profile $kind (dig (print "profile." $kind) false $s) }}{{ end -}}
{{- range dig "profile.ranks" "0" $s | include "pilothouse.words" | fromJsonArray -}}
  {{- if or (not (regexMatch "^(0|[1-9][0-9]*)$" .)) (ge (int .) (int $run.gpus)) -}}
    {{- include "pilothouse.refuse" (list $ "training.profile.ranks has {}; ranks run from 0 to {}" . (sub $run.gpus 1)) -}}
  {{- end -}}
  {{- $_ := set $profile "ranks" (append $profile.ranks (int .)) -}}
{{- end -}}
{{- if not (or $profile.nsys $profile.pytorch $profile.memory) -}}
  {{- range $key := pick $s "profile.startStep" "profile.endStep" "profile.ranks" | keys | sortAlpha -}}
    {{- include "pilothouse.refuse" (list $ "training.{} is set but no profiler is on; set training.profile.nsys, .pytorch or .memory" $key) -}}
  {{- end -}}
{{- else if and $profile.nsys $profile.pytorch -}}
  {{- include "pilothouse.refuse" (list . "training.profile.nsys and training.profile.pytorch cannot run together; choose one") -}}
{{- else if and $run.steps (or (ge $profile.startStep $profile.endStep) (gt $profile.endStep $run.steps)) -}}
  {{- include "pilothouse.refuse" (list . "the profile from step {} to step {} does not fit in {} steps; change training.profile.startStep, .endStep or training.steps" $profile.startStep $profile.endStep $run.steps) -}}
{{- end -}}
{{- $_ := set $run "profile" $profile -}}
{{- $_ := set $run "tensorboard" ($s.tensorboard | default false) -}}

{{- $wandb := dict -}}
{{- range $key := list "project" "name" "entity" }}{{ $_ := set $wandb $key (get $s (print "wandb." $key) | include "pilothouse.text") }}{{ end -}}
{{- if and (or $wandb.name $wandb.entity) (not $wandb.project) -}}
  {{- include "pilothouse.refuse" (list . "training.wandb has no project, so nothing would be logged; set training.wandb.project") -}}
{{- end -}}
{{- $_ := set $run "wandb" $wandb -}}
{{- end -}}

{{/* Settings that this engine would not read. */}}
{{- define "pilothouse.unsupported" -}}
{{- $reads := get (dict
  "smoke" "^(model(\\..*)?|precision|entrypoint|steps|.*BatchSize|sequenceLength|.*earningRate|warmupSteps|parallelism\\.[tp]p|data\\.allowMock|validation\\.(interval|batches)|checkpoint\\..*|finetune\\.(folder|import|prepareData|train))$"
  "custom" "^(model|precision|steps|globalBatchSize|sequenceLength|checkpoint\\.(folder|interval))$") .run.engine -}}
{{- range $key, $value := .settings -}}
  {{- $off := or (not $value) (and (hasPrefix "parallelism." $key) (has (toString $value) (list "1" "None" "none"))) -}}
  {{- if or $off (regexMatch $reads $key) -}}
  {{- else if eq $.run.engine "custom" -}}
    {{- include "pilothouse.notice" (list $ "training.{} has no effect on the custom engine; pass it to your launcher in workload.arguments" $key) -}}
  {{- else -}}
    {{- include "pilothouse.refuse" (list $ "the smoke engine does not support training.{}; unset it, or use the bridge engine" $key) -}}
  {{- end -}}
{{- end -}}
{{- if and (eq .run.engine "custom") (not .values.workload_launcher) -}}
  {{- include "pilothouse.refuse" (list . "training.engine=custom runs your launcher alone, and none was given; add --set-file workload_launcher=FILE") -}}
{{- end -}}
{{- end -}}
