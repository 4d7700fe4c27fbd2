{{/* run.stages, one replicated job each in the order they run, and run.finetune. */}}
{{- define "pilothouse.stages" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $_ := set $run "stages" list -}}
{{- $tunes := and (ne $run.task "pretrain") (ne $run.engine "custom") -}}
{{- if $tunes -}}
  {{- include "pilothouse.finetune" . -}}
{{- else if ne $run.engine "custom" -}}
  {{- range $key, $value := $s -}}
    {{- if and (hasPrefix "finetune." $key) (or $value (eq $key "finetune.train")) -}}
      {{- include "pilothouse.refuse" (list $ "training.{} is for fine-tuning; set training.task to sft or lora" $key) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if or (not $tunes) (dig "finetune.train" true $s) -}}
  {{- $_ := set $run "stages" (append $run.stages (dict "name" (ternary "train" "workload" $tunes) "nodes" $run.nodes "gpusPerNode" $run.gpusPerNode "trains" true)) -}}
{{- else if not $run.stages -}}
  {{- include "pilothouse.refuse" (list . "training.finetune.train=false leaves no stage to run; turn on the import or the data stage, and unset training.dryRun") -}}
{{- end -}}

{{- /* JobSet names a pod RELEASE-JOB-0-INDEX-xxxxx, and its Service after the release. */ -}}
{{- $longest := 53 -}}
{{- range $run.stages }}{{ $longest = min $longest (sub 53 (add (len .name) (sub .nodes 1 | toString | len))) }}{{ end -}}
{{- if gt (len $run.name) (int $longest) -}}
  {{- include "pilothouse.refuse" (list . "the release name {} is too long: it has {} characters, and with {} pods at most {} fit in a 63-character pod name; choose a shorter one" $run.name (len $run.name) $run.nodes $longest) -}}
{{- else if not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" $run.name) -}}
  {{- include "pilothouse.refuse" (list . "the release name {} cannot name a JobSet; start with a letter, and use only lower-case letters, digits and -" $run.name) -}}
{{- end -}}
{{- end -}}

{{/* run.finetune, and the stages before training. */}}
{{- define "pilothouse.finetune" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $pretrained := $run.checkpoint.pretrained -}}
{{- $folder := get $s "finetune.folder" | default .values.workload.nemoHome | default (include "pilothouse.inArtifacts" (list . "finetune")) -}}
{{- if not (include "pilothouse.durable" (list . $folder)) -}}
  {{- include "pilothouse.refuse" (list . "training.task={} needs shared storage for the model and the data, and {}; put training.finetune.folder on a writable PVC or bucket mount, or set artifacts.bucket" $run.task (empty $folder | ternary "there is no folder for them" (print $folder " is on no writable bucket or PVC"))) -}}
{{- end -}}

{{- $source := get $s "finetune.source" | include "pilothouse.text" | trim | trimPrefix "hf://" | trimPrefix "https://huggingface.co/" | trimSuffix "/" -}}
{{- if hasPrefix "/" $source -}}
  {{- include "pilothouse.needsMount" (list . "finetune.source" $source) -}}
{{- else if and $source (not (regexMatch "^\\w[-\\w.]*/\\w[-\\w.]*$" $source)) -}}
  {{- include "pilothouse.refuse" (list . "training.finetune.source={} names no model; write ORG/NAME as on Hugging Face, or the absolute path of its folder on a mount" $source) -}}
{{- end -}}
{{- /* The examples must be packed with the tokenizer of the model that is imported. */ -}}
{{- $_ := set $run.data "tokenizer" ($run.data.tokenizer | default $source) -}}
{{- $_ := set $run "finetune" (dict "folder" $folder "source" ($source | default $run.model.hubRepo | default "")) -}}
{{- if hasSuffix ".model" $run.data.tokenizer -}}
  {{- include "pilothouse.refuse" (list . "training.data.tokenizer={} is a SentencePiece file, and a fine-tune packs with a Hugging Face tokenizer; give its folder or name" $run.data.tokenizer) -}}
{{- end -}}
{{- if and $run.preset (gt $run.microBatchSize 1) -}}
  {{- include "pilothouse.problem" (list . "packed" "packed examples need a micro batch of 1, not {}; raise training.sequenceLength instead" $run.microBatchSize) -}}
{{- end -}}

{{- $imports := dig "finetune.import" (not $pretrained) $s -}}
{{- $trains := dig "finetune.train" true $s -}}
{{- if and $imports $pretrained -}}
  {{- include "pilothouse.refuse" (list . "training.finetune.import and training.checkpoint.pretrained both give the starting weights; keep one") -}}
{{- else if and $trains (not (or $imports $pretrained)) -}}
  {{- include "pilothouse.refuse" (list . "with neither an import nor a checkpoint, training.task={} would start from random weights; set training.checkpoint.pretrained, or leave training.finetune.import on" $run.task) -}}
{{- end -}}

{{- $stages := list -}}
{{- /* Kueue adds up the requests of all stages, so only what cannot run without a GPU asks for one. Both trainers convert a model on CUDA. */ -}}
{{- if $imports }}{{ $stages = append $stages (dict "name" "import" "nodes" 1 "gpusPerNode" (eq $run.engine "smoke" | ternary 0 1)) }}{{ end -}}
{{- if dig "finetune.prepareData" true $s }}{{ $stages = append $stages (dict "name" "data" "nodes" 1 "gpusPerNode" 0) }}{{ end -}}
{{- if and $run.dryRun $stages -}}
  {{- include "pilothouse.notice" (list . "a dry run imports no model and prepares no data") -}}
{{- else -}}
  {{- $_ := set $run "stages" $stages -}}
  {{- if and $imports $trains $run.preset .values.queue -}}
    {{- include "pilothouse.notice" (list . "Kueue reserves all {} GPUs while the import runs on one, and by default evicts a run that is not training after 30 minutes; docs/finetune.md shows how to import first, alone" (add1 $run.gpus)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
