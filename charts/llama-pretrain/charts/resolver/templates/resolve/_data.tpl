{{/* run.data: what training reads. */}}
{{- define "pilothouse.data" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $data := dict "paths" (include "pilothouse.blend" (list . "data.paths") | fromJsonArray) "tokenizer" (include "pilothouse.repository" (list . "data.tokenizer")) "indexFolder" (get $s "data.indexFolder") -}}
{{- include "pilothouse.ownData" (list . $data) -}}
{{- $text := or $data.paths $data.raw -}}
{{- if and $data.tokenizer (eq $run.engine "bridge") (join "\n" $run.arguments | regexMatch "(?m)^\\+*tokenizer\\.") -}}
  {{- include "pilothouse.refuse" (list . "training.data.tokenizer replaces the whole tokenizer section, so tokenizer.* overrides would not take effect; keep one of the two") -}}
{{- end -}}
{{- if and (hasPrefix "/" $run.entrypoint) (not $run.embedded) (not (regexMatch "^/(opt|workload)/" $run.entrypoint)) (not (include "pilothouse.mountOf" (list . $run.entrypoint))) -}}
  {{- include "pilothouse.notice" (list . "training.entrypoint={} is on no mount, so it must be in the image" $run.entrypoint) -}}
{{- end -}}
{{- if eq $run.engine "custom" -}}
{{- else if and $text (ne $run.task "pretrain") -}}
  {{- include "pilothouse.refuse" (list . "training.data.{} is for pre-training; give training.task={} its examples in training.data.chat" (empty $data.raw | ternary "paths" "raw") $run.task) -}}
{{- else if and $data.chat (eq $run.task "pretrain") -}}
  {{- include "pilothouse.refuse" (list . "training.data.chat is for fine-tuning; set training.task to sft or lora, or give plain text in training.data.raw") -}}
{{- else if and $data.paths $data.raw -}}
  {{- include "pilothouse.refuse" (list . "training.data.raw and training.data.paths cannot be blended; keep one") -}}
{{- else if not $run.preset -}}
{{- else if $text -}}
  {{- $beside := empty $run.checkpoint.folder | ternary (include "pilothouse.inArtifacts" (list . "data-index")) (print $run.checkpoint.folder "/data-index") -}}
  {{- $_ := set $data "indexFolder" ($data.indexFolder | default $beside) -}}
  {{- if not (include "pilothouse.durable" (list . $data.indexFolder)) -}}
    {{- include "pilothouse.refuse" (list . "rank 0 builds the dataset's index and all ranks read it; put training.data.indexFolder on a writable bucket or PVC mount") -}}
  {{- end -}}
  {{- if not (or $data.tokenizer $data.raw $s.weights) -}}
    {{- include "pilothouse.notice" (list . "training.data.tokenizer is not set, so the preset's is used, which for most models is a placeholder") -}}
  {{- end -}}
{{- else if $data.indexFolder -}}
  {{- include "pilothouse.refuse" (list . "training.data.indexFolder is set without training.data.paths; set both or neither") -}}
{{- else if and (eq $run.mode "train") (eq $run.task "pretrain") (not (get $s "data.allowMock")) -}}
  {{- include "pilothouse.refuse" (list . "training.mode=train would learn from mock data; set training.data.paths or training.data.raw, or training.data.allowMock=true for a rehearsal") -}}
{{- end -}}
{{- $_ := set $run "data" $data -}}
{{- end -}}

{{/* Takes (list CONTEXT DATA), and adds what the data stage needs to prepare the user's files. */}}
{{- define "pilothouse.ownData" -}}
{{- $ctx := first . }}{{ $data := last . }}{{ $s := $ctx.settings -}}
{{- if ne $ctx.run.engine "custom" -}}
  {{- range $kind := list "raw" "chat" -}}
    {{- with include "pilothouse.blend" (list $ctx (print "data." $kind)) | fromJsonArray }}{{ $_ := set $data $kind . }}{{ end -}}
  {{- end -}}
  {{- range $key, $for := dict "textField" "raw" "separator" "raw" "heldOut" "chat" "maxBadRecords" "raw chat" "pods" "raw" -}}
    {{- if and (hasKey $s (print "data." $key)) (not (or (and $data.raw (contains "raw" $for)) (and $data.chat (contains "chat" $for)))) -}}
      {{- include "pilothouse.refuse" (list $ctx "training.data.{} goes with training.data.{}; unset it" $key (replace " " " or ." $for)) -}}
    {{- end -}}
  {{- end -}}
  {{- with get $s "data.textField" }}{{ $_ := set $data "textField" (include "pilothouse.text" .) }}{{ end -}}
  {{- with get $s "data.separator" | include "pilothouse.text" }}{{ $_ := set $data "separator" . }}{{ end -}}
  {{- with get $s "data.maxBadRecords" }}{{ $_ := set $data "maxBadRecords" (int .) }}{{ end -}}
  {{- if hasKey $s "data.heldOut" }}{{ $_ := set $data "heldOut" (get $s "data.heldOut" | float64) }}{{ end -}}
  {{- if gt (float64 $data.heldOut) 0.5 -}}
    {{- include "pilothouse.refuse" (list $ctx "training.data.heldOut={} is a share from 0 to 0.5; write 0.05 for 5%" $data.heldOut) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT KEY) and gives that setting as a Hugging Face name, or as an absolute path. */}}
{{- define "pilothouse.repository" -}}
{{- $ctx := first . -}}
{{- $name := get $ctx.settings (last .) | include "pilothouse.text" | trim | trimPrefix "hf://" | trimPrefix "https://huggingface.co/" | trimSuffix "/" -}}
{{- if hasPrefix "." $name }}{{ $name = include "pilothouse.local" (list $ctx $name) }}{{ end -}}
{{- if hasPrefix "/" $name }}{{ include "pilothouse.needsMount" (list $ctx (last .) $name) }}{{ end -}}
{{- $name -}}
{{- end -}}

{{/* run.validation, which is absent when it is off. */}}
{{- define "pilothouse.validation" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $paths := include "pilothouse.blend" (list . "validation.paths") | fromJsonArray -}}
{{- $interval := dig "validation.interval" (div $run.steps 10 | min 1000 | max 1) $s | int -}}
{{- $batches := dig "validation.batches" (div $interval 50 | min 10 | max 1) $s | int -}}
{{- $asked := or $paths (hasKey $s "validation.interval") (hasKey $s "validation.batches") -}}
{{- $text := or (get $s "data.paths") (get $s "data.raw") -}}
{{- $real := or $text (ne $run.task "pretrain") -}}
{{- if eq $run.engine "custom" -}}
{{- else if and $paths (not (and $interval $batches)) -}}
  {{- include "pilothouse.refuse" (list . "training.validation.paths is set, and an interval or batches of 0 turns validation off; unset one of them") -}}
{{- else if and $paths $run.preset (not $text) -}}
  {{- include "pilothouse.refuse" (list . "training.validation.paths goes with training.data.paths or .raw; mock data and a fine-tune's examples have a held-out part of their own, so unset it") -}}
{{- else if and $interval $batches (or $asked (and $real (eq $run.mode "train"))) -}}
  {{- $_ := set $run "validation" (dict "interval" $interval "batches" $batches "paths" $paths) -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT KEY) and gives that setting as Megatron reads it, in JSON: paths, each after its weight or none. */}}
{{- define "pilothouse.blend" -}}
{{- $ctx := first . }}{{ $key := last . -}}
{{- $words := list }}{{ $order := "" }}{{ $pairs := hasSuffix "paths" $key -}}
{{- $entries := get $ctx.settings $key | default list -}}
{{- range $entries -}}
  {{- $text := include "pilothouse.text" . -}}
  {{- /* A folder's listing names both files of a pair. */ -}}
  {{- if and (hasSuffix ".idx" $text) (has (print (trimSuffix ".idx" $text) ".bin") $entries) }}{{ continue }}{{ end -}}
  {{- if not (regexMatch "^[-+0-9.e]*$" $text | and (ne $text ".")) }}{{ $text = include "pilothouse.local" (list $ctx $text) }}{{ end -}}
  {{- $word := ternary (regexReplaceAll "\\.(bin|idx)$" $text "") $text $pairs -}}
  {{- $words = append $words $word -}}
  {{- if hasPrefix "/" $word -}}
    {{- $order = print $order "p" -}}
    {{- $other := and (eq $word $text) (regexMatch "(?i)\\.(jsonl?|ndjson|parquet|arrow|txt|[ct]sv|npy|gz|zstd?|xz|bz2|zip|tar)$" $word) -}}
    {{- $folder := hasSuffix "/" $word }}{{ range $ctx.pod.mounts }}{{ $folder = or $folder (eq .path $text) }}{{ end -}}
    {{- if and $pairs (or $other $folder (regexMatch "[*?]" $word)) -}}
      {{- include "pilothouse.refuse" (list $ctx "training.{} has {}, which is {} and not the prefix of a .bin and .idx pair; give text in training.data.raw, or name each pair, such as /data/c4_text_document" $key $text (ternary "another kind of file" (ternary "a folder" "a pattern" $folder) $other)) -}}
    {{- end -}}
    {{- include "pilothouse.needsMount" (list $ctx $key $word) -}}
  {{- else if and (regexMatch "^[0-9]*\\.?[0-9]+$" $word) (float64 $word) -}}
    {{- $order = print $order "w" -}}
  {{- else -}}
    {{- include "pilothouse.refuse" (list $ctx "training.{} has \"{}\"; each entry is an absolute path on a mount, or a weight above 0" $key $text) -}}
  {{- end -}}
{{- end -}}
{{- if ne (len $order) (len $words) -}}
{{- else if and (eq $key "data.chat") (contains "w" $order) -}}
  {{- include "pilothouse.refuse" (list $ctx "training.data.chat takes no weights; list only the files") -}}
{{- else if regexMatch "^w+$" $order -}}
  {{- include "pilothouse.refuse" (list $ctx "training.{} has weights and no path; write [WEIGHT, /PATH, ...]" $key) -}}
{{- else if not (regexMatch "^(p*|(wp)+)$" $order) -}}
  {{- include "pilothouse.refuse" (list $ctx "training.{}=[{}] has its weights out of order; put one weight before each path, as in [0.7, /data/a, 0.3, /data/b], or give none" $key (join ", " $words | abbrev 200)) -}}
{{- end -}}
{{- toJson $words -}}
{{- end -}}
