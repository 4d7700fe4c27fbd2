{{/* run.export, and the stage that writes it. */}}
{{- define "pilothouse.export" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $trains := dig "finetune.train" true $s -}}
{{- $on := dig "export.enabled" (or (hasKey $s "export.folder") (not (empty (get $s "export.merge")))) $s -}}
{{- if and $on (not $run.dryRun) (or $trains (get $s "finetune.prepared")) -}}
  {{- $folder := include "pilothouse.local" (list . (get $s "export.folder")) | default (include "pilothouse.inArtifacts" (list . "export")) -}}
  {{- $_ := set $run "export" (dict "folder" (clean $folder) "merge" (dig "export.merge" false $s)) -}}
  {{- if hasKey $s "export.step" }}{{ $_ := set $run.export "step" (get $s "export.step" | int) }}{{ end -}}
  {{- $waits := and $trains (not (empty .values.queue)) (not $run.embedded) -}}
  {{- $taken := list $run.artifacts.folder $run.checkpoint.folder (dig "finetune" "folder" "" $run) -}}
  {{- range .pod.mounts }}{{ $taken = append $taken .path }}{{ end -}}
  {{- if not $run.checkpoint.folder -}}
    {{- /* Train mode has asked for that folder already. */ -}}
    {{- if ne $run.mode "train" }}{{ include "pilothouse.refuse" (list . "an export reads the last checkpoint, and this run saves none; set training.mode=train") }}{{ end -}}
  {{- else if not (and (hasPrefix "/" $folder) (include "pilothouse.durable" (list . $folder))) -}}
    {{- include "pilothouse.refuse" (list . "the export needs durable storage, and {}; put training.export.folder on a writable bucket or PVC mount, or set artifacts.bucket" (empty $folder | ternary "there is no folder for it" (print $folder " is on none"))) -}}
  {{- else if has $run.export.folder $taken -}}
    {{- include "pilothouse.refuse" (list . "training.export.folder={} holds other things; name a folder of its own, such as {}/export" $folder $run.export.folder) -}}
  {{- else if and $run.export.merge (ne $run.task "lora") -}}
    {{- include "pilothouse.refuse" (list . "training.export.merge is for an adapter, and training.task={} exports a whole model anyway; unset it" $run.task) -}}
  {{- else if dig "tuning" "fsdp" false $run -}}
    {{- include "pilothouse.refuse" (list . "the trainer's exporter cannot read FSDP's checkpoints; train without FSDP, with another training.variant or training.precision if the preset has it") -}}
  {{- else if and $waits (eq (toString .values.checks.earlyStop) "false") -}}
    {{- include "pilothouse.refuse" (list . "in a queue the export waits for the last step, which checks.earlyStop=false lets the run leave out; export afterwards, with `pilothouse export`") -}}
  {{- end -}}
  {{- $stage := dict "name" "export" "nodes" 1 "gpusPerNode" (include "pilothouse.convertingGpus" . | int) -}}
  {{- /* Kueue evicts a JobSet that is not ready in time, and counts one as ready only while all its jobs have started. */ -}}
  {{- if $waits }}{{ $_ := set $stage "waits" true }}{{ end -}}
  {{- if and $waits $stage.gpusPerNode -}}
    {{- include "pilothouse.notice" (list . "Kueue reserves one more GPU for the export from the start; to keep its node free during a long run, use `pilothouse export` afterwards instead") -}}
  {{- end -}}
  {{- $_ := set $run "stages" (append $run.stages $stage) -}}
{{- end -}}
{{- end -}}
