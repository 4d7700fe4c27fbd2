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

