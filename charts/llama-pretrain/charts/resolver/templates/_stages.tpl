{{/* run.stages, one JobSet each in the order they run, and the folders that they write. */}}
{{- define "pilothouse.stages" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $_ := set $run "stages" list -}}
{{- $tunes := and (ne $run.task "pretrain") (ne $run.engine "custom") -}}
{{- $trains := or (eq $run.engine "custom") (dig "finetune.train" true $s) -}}
{{- if and (ne $run.engine "custom") (or $tunes $s.weights (get $s "data.raw") (get $s "validation.sets")) }}{{ include "pilothouse.preparation" . }}{{ end -}}
{{- if and $trains .values.queue (not (or $run.embedded $s.dryRun (eq $run.engine "custom"))) }}{{ include "pilothouse.holdFirst" . }}{{ end -}}
{{- /* The data stage also fetches the benchmarks, so that a wrong name shows before the training. */ -}}
{{- if and $trains (eq $run.engine "bridge") (get $s "evaluation.tasks") (not (or $tunes $s.dryRun (get $s "data.raw") (toJson $run.stages | contains `"name":"data"`))) -}}
  {{- $_ := set $run "stages" (prepend $run.stages (dict "name" "data" "nodes" 1 "gpusPerNode" 0)) -}}
{{- end -}}
{{- if $trains -}}
  {{- $_ := set $run "stages" (append $run.stages (dict "name" (ternary "train" "workload" $tunes) "nodes" $run.nodes "gpusPerNode" $run.gpusPerNode "trains" true)) -}}
{{- end -}}
{{- if ne $run.engine "custom" }}{{ include "pilothouse.export" . }}{{ end -}}
{{- if not $run.stages -}}
  {{- include "pilothouse.refuse" (list . "training.finetune.train=false leaves no stage to run; turn on the import or the data stage, and unset training.dryRun") -}}
{{- end -}}

{{- /* The training's JobSet has the release's name. JobSet names a pod JOBSET-STAGE-0-INDEX-xxxxx, and its Service JOBSET. */ -}}
{{- $main := last $run.stages | default dict }}{{ $longest := 53 }}{{ $jobSets := list -}}
{{- range $run.stages }}{{ if .trains }}{{ $main = . }}{{ end }}{{ end -}}
{{- range $run.stages -}}
  {{- $room := sub 53 (add (len .name) (sub .nodes 1 | toString | len)) }}{{ $name := print $run.name "-" .name -}}
  {{- if eq .name $main.name }}{{ $name = $run.name }}{{ $longest = $room -}}
  {{- else if gt (len $name) (int $room) -}}
    {{- $name = print (trunc (sub $room (add (len .name) 7) | int) $run.name) "-" (sha256sum $run.name | trunc 5) "-" .name -}}
  {{- end -}}
  {{- $_ := set . "jobset" $name }}{{ $jobSets = append $jobSets $name -}}
{{- end -}}
{{- $_ := set .pod "jobSets" $jobSets }}{{ $_ := set .pod "chained" (or (gt (len $run.stages) 1) (not (empty .root.Phase))) -}}
{{- $_ := set .pod "changeable" (and $main.trains $run.checkpoint.folder (not $s.dryRun) (not $run.embedded) | empty | not) -}}
{{- $_ := set .pod "settings" $s }}{{ $_ := set .pod "sizes" .sizes -}}
{{- if gt (len $run.name) (int $longest) -}}
  {{- include "pilothouse.refuse" (list . "the release name {} is too long: it has {} characters, and with {} pods at most {} fit in a 63-character pod name; choose a shorter one" $run.name (len $run.name) $run.nodes $longest) -}}
{{- else if not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" $run.name) -}}
  {{- include "pilothouse.refuse" (list . "the release name {} cannot name a JobSet; start with a letter, and use only lower-case letters, digits and -" $run.name) -}}
{{- end -}}
{{- end -}}

{{/* Any pod 0 keeps the checkpoint that the run starts from out of its parent's pruning, and the data stage's is in no queue.
So that stage goes first, and a run with no data to prepare gets one that does only this. */}}
{{- define "pilothouse.holdFirst" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $named := "/iter_[0-9]+/?$" -}}
{{- $holds := or (regexMatch $named $run.checkpoint.loadFrom) (regexMatch $named $run.checkpoint.pretrained) (and (get $s "checkpoint.branch") (not (dig "phase" "parent" "" $run))) -}}
{{- if not (and $holds $run.checkpoint.folder) -}}
{{- else if or (get $s "data.raw") (get $s "data.chat") (get $s "validation.sets") }}{{ $_ := set $run "stages" (reverse $run.stages) -}}
{{- else if eq $run.task "pretrain" }}{{ $_ := set $run "stages" (prepend $run.stages (dict "name" "data" "nodes" 1 "gpusPerNode" 0)) }}{{ end -}}
{{- end -}}

{{/* NVIDIA's trainers convert a model on CUDA. */}}
{{- define "pilothouse.convertingGpus" }}{{ eq .run.engine "smoke" | ternary 0 1 }}{{ end -}}

{{/* run.finetune.folder, and the stages before training. */}}
{{- define "pilothouse.preparation" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $pretrained := $run.checkpoint.pretrained }}{{ $tunes := ne $run.task "pretrain" -}}
{{- $folder := get $s "finetune.folder" | default .values.workload.nemoHome | default (include "pilothouse.inArtifacts" (list . (ternary "finetune" "prepared" $tunes))) -}}
{{- if not (include "pilothouse.durable" (list . $folder)) -}}
  {{- include "pilothouse.refuse" (list . "training.task={} needs shared storage for the model and the data, and {}; put training.finetune.folder on a writable PVC or bucket mount, or set artifacts.bucket" $run.task (empty $folder | ternary "there is no folder for them" (print $folder " is on no writable bucket or PVC"))) -}}
{{- end -}}
{{- $_ := set $run "finetune" (dict "folder" $folder) -}}

{{- $own := or (get $s "data.raw") (get $s "data.chat") (get $s "validation.sets") -}}
{{- $prepared := get $s "finetune.prepared" }}{{ $trains := dig "finetune.train" true $s -}}
{{- $loads := or $tunes $s.weights (get $s "finetune.source") | empty | not -}}
{{- $imports := and $loads (dig "finetune.import" (not $pretrained) $s) -}}
{{- $_ := set .allocation "imports" $imports -}}
{{- $stages := list -}}
{{- /* A phase that goes on with another's optimizer finds the weights that the first of them imported. */ -}}
{{- if and $imports (not (dig "phase" "parent" "" $run)) }}{{ $stages = append $stages (dict "name" "import" "nodes" 1 "gpusPerNode" (include "pilothouse.convertingGpus" . | int)) }}{{ end -}}
{{- if and (or $tunes $own) (dig "finetune.prepareData" true $s) -}}
  {{- $stages = append $stages (dict "name" "data" "nodes" (dig "data.pods" 1 $s | int) "gpusPerNode" 0) -}}
{{- end -}}
{{- if $prepared -}}
{{- else if and $s.dryRun $stages -}}
  {{- include "pilothouse.notice" (list . "a dry run imports no model and prepares no data") -}}
{{- else -}}
  {{- $_ := set $run "stages" $stages -}}
{{- end -}}
{{- end -}}

{{/* run.export.folder, and the stage that writes it. */}}
{{- define "pilothouse.export" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $trains := dig "finetune.train" true $s -}}
{{- $on := dig "export.enabled" (or (hasKey $s "export.folder") (not (empty (get $s "export.merge")))) $s -}}
{{- if and $on (not $s.dryRun) (or $trains (get $s "finetune.prepared")) -}}
  {{- $folder := get $s "export.folder" | include "pilothouse.text" | default (include "pilothouse.inArtifacts" (list . "export")) -}}
  {{- /* On the user's own machine, a relative path starts from where they ran the command. */ -}}
  {{- if and $folder $run.embedded .values.workingFolder (not (regexMatch "^(/|[a-z0-9]+://)" $folder)) -}}
    {{- $folder = print .values.workingFolder "/" $folder -}}
  {{- end -}}
  {{- $_ := set $run "export" (dict "folder" (clean $folder)) -}}
  {{- $taken := list $run.artifacts.folder $run.checkpoint.folder (dig "finetune" "folder" "" $run) -}}
  {{- range .pod.mounts }}{{ $taken = append $taken .path }}{{ end -}}
  {{- if not $run.checkpoint.folder -}}
    {{- /* Train mode has asked for that folder already. */ -}}
    {{- if ne $run.mode "train" }}{{ include "pilothouse.refuse" (list . "an export reads the last checkpoint, and this run saves none; set training.mode=train") }}{{ end -}}
  {{- else if not (and (hasPrefix "/" $folder) (include "pilothouse.durable" (list . $folder))) -}}
    {{- include "pilothouse.refuse" (list . "the export needs durable storage, and {}; put training.export.folder on a writable bucket or PVC mount, or set artifacts.bucket" (empty $folder | ternary "there is no folder for it" (print $folder " is on none"))) -}}
  {{- else if has $run.export.folder $taken -}}
    {{- include "pilothouse.refuse" (list . "training.export.folder={} holds other things; name a folder of its own, such as {}/export" $folder $run.export.folder) -}}
  {{- end -}}
  {{- $_ := set $run "stages" (append $run.stages (dict "name" "export" "nodes" 1 "gpusPerNode" (include "pilothouse.convertingGpus" . | int))) -}}
{{- end -}}
{{- end -}}
