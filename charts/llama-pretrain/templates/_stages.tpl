{{/* run.stages, one replicated job each in the order they run, and run.finetune. */}}
{{- define "pilothouse.stages" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $stages := list -}}
{{- $tunes := and (ne $run.task "pretrain") (ne $run.engine "custom") -}}
{{- if $tunes -}}
  {{- $folder := get $s "finetune.folder" | default .values.workload.nemoHome | default (include "pilothouse.inArtifacts" (list . "finetune")) -}}
  {{- if not (include "pilothouse.durable" (list . $folder)) -}}
    {{- include "pilothouse.refuse" (list . "training.task={} needs shared storage for the model and the data; put training.finetune.folder on a writable PVC or bucket mount, or set artifacts.bucket" $run.task) -}}
  {{- end -}}
  {{- $imports := dig "finetune.import" (not $run.checkpoint.pretrained) $s -}}
  {{- if and $imports $run.checkpoint.pretrained -}}
    {{- include "pilothouse.refuse" (list . "training.finetune.import and training.checkpoint.pretrained both give the starting weights; keep one") -}}
  {{- else if not (or $imports $run.checkpoint.pretrained) -}}
    {{- include "pilothouse.refuse" (list . "with neither an import nor a checkpoint, training.task={} would start from random weights; set training.checkpoint.pretrained, or leave training.finetune.import on" $run.task) -}}
  {{- end -}}
  {{- $_ := set $run "finetune" (dict "folder" $folder "source" (get $s "finetune.source" | default $run.model.hubRepo | default "" | toString)) -}}
  {{- /* Kueue adds up the requests of all stages, so a stage asks for a GPU only if it cannot run without one. */ -}}
  {{- if $imports }}{{ $stages = append $stages (dict "name" "import" "nodes" 1 "gpusPerNode" (eq $run.engine "nemo2" | ternary 1 0)) }}{{ end -}}
  {{- if dig "finetune.prepareData" true $s }}{{ $stages = append $stages (dict "name" "data" "nodes" 1 "gpusPerNode" 0) }}{{ end -}}
{{- else if ne $run.engine "custom" -}}
  {{- range $key, $value := $s -}}
    {{- if and $value (hasPrefix "finetune." $key) }}{{ include "pilothouse.refuse" (list $ "training.{} is for fine-tuning; set training.task to sft or lora" $key) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $run "stages" (append $stages (dict "name" (ternary "train" "workload" $tunes) "nodes" $run.nodes "gpusPerNode" $run.gpusPerNode "trains" true)) -}}

{{- /* JobSet names a pod RELEASE-JOB-0-INDEX-xxxxx, and its Service after the release. */ -}}
{{- $longest := 53 -}}
{{- range $run.stages }}{{ $longest = min $longest (sub 53 (add (len .name) (sub .nodes 1 | toString | len))) }}{{ end -}}
{{- if gt (len $run.name) (int $longest) -}}
  {{- include "pilothouse.refuse" (list . "the release name {} is too long: it has {} characters, and with {} pods at most {} fit in a 63-character pod name; choose a shorter one" $run.name (len $run.name) $run.nodes $longest) -}}
{{- else if not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" $run.name) -}}
  {{- include "pilothouse.refuse" (list . "the release name {} cannot name a JobSet; start with a letter, and use only lower-case letters, digits and -" $run.name) -}}
{{- end -}}
{{- end -}}
