{{/* run.stages, one replicated job each in the order they run, with run.finetune and run.export. */}}
{{- define "pilothouse.stages" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $_ := set $run "stages" list -}}
{{- $tunes := and (ne $run.task "pretrain") (ne $run.engine "custom") -}}
{{- $trains := or (eq $run.engine "custom") (dig "finetune.train" true $s) -}}
{{- if eq $run.engine "custom" -}}
{{- else if or $tunes $s.weights $run.data.raw -}}
  {{- include "pilothouse.preparation" . -}}
{{- else if not (get $s "finetune.prepared") -}}
  {{- range $key, $value := $s -}}
    {{- if and (hasPrefix "finetune." $key) (or $value (eq $key "finetune.train")) -}}
      {{- include "pilothouse.refuse" (list $ "training.{} is for fine-tuning, or goes with training.weights or training.data.raw; set training.task to sft or lora" $key) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if $trains -}}
  {{- $_ := set $run "stages" (append $run.stages (dict "name" (ternary "train" "workload" $tunes) "nodes" $run.nodes "gpusPerNode" $run.gpusPerNode "trains" true)) -}}
{{- end -}}
{{- if ne $run.engine "custom" }}{{ include "pilothouse.export" . }}{{ end -}}
{{- if not $run.stages -}}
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

{{/* Kueue adds up the requests of all stages, so only what cannot run without a GPU asks for one. NVIDIA's trainers convert a model on CUDA. */}}
{{- define "pilothouse.convertingGpus" }}{{ eq .run.engine "smoke" | ternary 0 1 }}{{ end -}}

{{/* run.finetune, and the stages before training. */}}
{{- define "pilothouse.preparation" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $pretrained := $run.checkpoint.pretrained }}{{ $tunes := ne $run.task "pretrain" -}}
{{- $folder := get $s "finetune.folder" | default .values.workload.nemoHome | default (include "pilothouse.inArtifacts" (list . (ternary "finetune" "prepared" $tunes))) -}}
{{- if not (include "pilothouse.durable" (list . $folder)) -}}
  {{- include "pilothouse.refuse" (list . "training.task={} needs shared storage for the model and the data, and {}; put training.finetune.folder on a writable PVC or bucket mount, or set artifacts.bucket" $run.task (empty $folder | ternary "there is no folder for them" (print $folder " is on no writable bucket or PVC"))) -}}
{{- end -}}

{{- $key := empty $s.weights | ternary "finetune.source" "weights" -}}
{{- $source := include "pilothouse.repository" (list . $key) -}}
{{- if and $source (not (regexMatch "^(/.*|\\w[-\\w.]*/\\w[-\\w.]*)$" $source)) -}}
  {{- include "pilothouse.refuse" (list . "training.{}={} names no model; write ORG/NAME as on Hugging Face, or the absolute path of its folder on a mount" $key $source) -}}
{{- else if and (hasKey $s "finetune.source") (ne (include "pilothouse.repository" (list . "finetune.source")) $source) -}}
  {{- include "pilothouse.refuse" (list . "training.weights and training.finetune.source name different models; keep training.weights") -}}
{{- end -}}
{{- /* The data must be prepared with the tokenizer of the model that is imported. */ -}}
{{- $own := or $run.data.raw $run.data.chat -}}
{{- $_ := set $run.data "tokenizer" ($run.data.tokenizer | default $source | default (empty $run.data.raw | ternary "" $run.model.hubRepo) | default "") -}}
{{- $_ := set $run "finetune" (dict "folder" $folder "source" ($source | default (ternary $run.model.hubRepo "" $tunes) | default "")) -}}
{{- if and (or $tunes $own) (hasSuffix ".model" $run.data.tokenizer) -}}
  {{- include "pilothouse.refuse" (list . "training.data.tokenizer={} is a SentencePiece file, and the data stage needs a Hugging Face tokenizer; give its folder or name" $run.data.tokenizer) -}}
{{- else if and (or $own (and $tunes $run.preset)) (not (or $run.data.tokenizer $run.model.hubRepo)) -}}
  {{- include "pilothouse.refuse" (list . "the data stage needs a tokenizer, and {} has none; set training.data.tokenizer to a Hugging Face name or folder" $run.model.name) -}}
{{- end -}}
{{- if and $tunes $run.preset (gt $run.microBatchSize 1) -}}
  {{- include "pilothouse.problem" (list . "packed" "packed examples need a micro batch of 1, not {}; raise training.sequenceLength instead" $run.microBatchSize) -}}
{{- end -}}

{{- $prepared := get $s "finetune.prepared" }}{{ $loads := or $tunes (not (empty $source)) -}}
{{- $imports := and $loads (dig "finetune.import" (not $pretrained) $s) -}}
{{- $trains := dig "finetune.train" true $s -}}
{{- if and $imports $pretrained -}}
  {{- include "pilothouse.refuse" (list . "training.finetune.import and training.checkpoint.pretrained both give the starting weights; keep one") -}}
{{- else if and $trains $loads (not (or $imports $pretrained)) -}}
  {{- include "pilothouse.refuse" (list . "with neither an import nor a checkpoint, training.task={} would start from random weights; set training.checkpoint.pretrained, or leave training.finetune.import on" $run.task) -}}
{{- else if and $imports $run.model.config (not $source) -}}
  {{- include "pilothouse.refuse" (list . "training.task={} needs weights to start from, and training.modelConfig has none; set training.weights to a Hugging Face name or folder" $run.task) -}}
{{- end -}}

{{- $stages := list -}}
{{- if $imports }}{{ $stages = append $stages (dict "name" "import" "nodes" 1 "gpusPerNode" (include "pilothouse.convertingGpus" . | int)) }}{{ end -}}
{{- if and (or $tunes $own) (dig "finetune.prepareData" true $s) -}}
  {{- $stages = append $stages (dict "name" "data" "nodes" (dig "data.pods" 1 $s | int) "gpusPerNode" 0) -}}
{{- end -}}
{{- if $prepared -}}
{{- else if and $run.dryRun $stages -}}
  {{- include "pilothouse.notice" (list . "a dry run imports no model and prepares no data") -}}
{{- else -}}
  {{- $_ := set $run "stages" $stages -}}
  {{- if and (or $imports $own) $stages $trains $run.preset .values.queue -}}
    {{- include "pilothouse.notice" (list . "Kueue reserves all {} GPUs during the stages before training, and by default evicts a run that is not training after 30 minutes; `pilothouse deploy --prepare` runs them first, alone" (add $run.gpus (ternary 1 0 $imports))) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
