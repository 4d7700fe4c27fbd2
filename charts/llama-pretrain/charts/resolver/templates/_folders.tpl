{{/* Where things are read and written, and whether that place lasts. */}}

{{/* Takes (list CONTEXT PATH). Gives "true" if all pods can write PATH and it outlives them, and marks its mount. */}}
{{- define "pilothouse.durable" -}}
{{- $ctx := first . -}}
{{- $position := include "pilothouse.mountOf" . -}}
{{- if $position -}}
  {{- $mount := index $ctx.pod.mounts (int $position) -}}
  {{- if and (or $mount.bucket $mount.claim) (not $mount.readOnly) }}{{ $_ := set $mount "written" true }}true{{ end -}}
{{- else if and (last .) $ctx.run.embedded -}}
  true
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT PATH) and gives the same place as gs://..., or nothing if it is in no bucket. */}}
{{- define "pilothouse.url" -}}
{{- with include "pilothouse.mountOf" . -}}
  {{- $mount := index (first $).pod.mounts (int .) -}}
  {{- if $mount.bucket }}gs://{{ printf "%s/%s/%s" $mount.bucket $mount.prefix (last $ | clean | trimPrefix $mount.path) | clean }}{{ end -}}
{{- end -}}
{{- end -}}

{{- define "pilothouse.artifactFolder" -}}
{{- $run := .run }}{{ $artifacts := .values.artifacts -}}
{{- $entry := .pod.env.ARTIFACT_DIR | default dict -}}
{{- $given := list $artifacts.folder .pod.bucketFolder $entry.value | compact -}}
{{- $folder := first $given | default "" -}}
{{- if and (gt (len $given) 1) (not $artifacts.folder) -}}
  {{- include "pilothouse.refuse" (list . "artifacts.bucket and the ARTIFACT_DIR entry of workload.envs both place the artifacts; keep one") -}}
{{- else if and (gt (len $given) 1) (not (or .run.embedded $run.phase)) -}}
  {{- include "pilothouse.notice" (list . "artifacts.folder={} replaces {}" $folder (last $given)) -}}
{{- end -}}
{{- if or $artifacts.folder .pod.bucketFolder -}}
  {{- $_ := unset .pod.env "ARTIFACT_DIR" }}{{ $_ := set $run "userEnv" (without $run.userEnv "ARTIFACT_DIR") -}}
{{- end -}}

{{- $url := "" -}}
{{- if not $folder -}}
  {{- if pick .settings "profile.nsys" "profile.pytorch" "profile.memory" "tensorboard" | values | compact -}}
    {{- include "pilothouse.installNotice" (list . "profiles and TensorBoard events go to the artifact folder and will be lost without one") -}}
  {{- end -}}
  {{- if not $entry.valueFrom -}}
    {{- include "pilothouse.installNotice" (list . "there is no artifact folder, so logs last only as long as the pods; set artifacts.bucket (--bucket)") -}}
  {{- end -}}
{{- else if or (not (hasPrefix "/" $folder)) (eq (clean $folder) "/") -}}
  {{- include "pilothouse.refuse" (list . "the artifact folder {} must be an absolute path below a mount; for a bucket, use artifacts.bucket" $folder) -}}
{{- else if not (include "pilothouse.durable" (list . $folder)) -}}
  {{- include "pilothouse.notice" (list . "the artifact folder {} is on no writable bucket or PVC, so it is lost with the pod" $folder) -}}
{{- else -}}
  {{- $url = include "pilothouse.url" (list . $folder) -}}
{{- end -}}
{{- $every := include "pilothouse.seconds" (list . "artifacts.publishEvery" $artifacts.publishEvery) | int | default (ternary 1 30 $run.embedded) -}}
{{- $buckets := dict }}{{ range .pod.mounts }}{{ if .bucket }}{{ $_ := set $buckets .path (include "pilothouse.url" (list $ .path)) }}{{ end }}{{ end -}}
{{- $_ := set $run "buckets" $buckets -}}
{{- with $run.phase }}{{ $_ := set . "url" (and .folder (include "pilothouse.url" (list $ .folder))) }}{{ end -}}
{{- $_ := set $run "artifacts" (dict "folder" $folder "url" $url "publishEveryS" $every) -}}
{{- end -}}

{{/* Takes (list CONTEXT NAME) and gives that folder inside the artifact folder, or nothing without one. */}}
{{- define "pilothouse.inArtifacts" -}}
{{- with (first .).run.artifacts.folder }}{{ print . "/" (last $) | clean }}{{ end -}}
{{- end -}}

{{/* The folders of run.checkpoint. */}}
{{- define "pilothouse.checkpointFolder" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- range $key := list "checkpoint.folder" "checkpoint.loadFrom" "checkpoint.pretrained" -}}
  {{- with get $s $key }}{{ $_ := set $s $key (replace "${ARTIFACT_DIR}" $run.artifacts.folder . | replace "${JOB_IDENTIFIER}" $run.name) }}{{ end -}}
  {{- if get $s $key | contains "${" -}}
    {{- include "pilothouse.refuse" (list $ "training.{}={} can hold only ${ARTIFACT_DIR} and ${JOB_IDENTIFIER}; write the rest out" $key (get $s $key)) -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $run "checkpoint" (dict "loadFrom" (get $s "checkpoint.loadFrom") "pretrained" (get $s "checkpoint.pretrained")) -}}
{{- if .pod.saves -}}
  {{- $folder := get $s "checkpoint.folder" | default (include "pilothouse.inArtifacts" (list . "checkpoints")) -}}
  {{- if not (include "pilothouse.durable" (list . $folder)) -}}
    {{- include "pilothouse.refuse" (list . "{} needs durable checkpoint storage, and {}; set artifacts.bucket (--bucket), or put training.checkpoint.folder on a bucket or PVC mount" (eq $run.mode "train" | ternary "training.mode=train" "saving") (empty $folder | ternary "there is no folder for it" (print $folder " is on no writable bucket or PVC"))) -}}
  {{- end -}}
  {{- $_ := merge $run.checkpoint (dict "folder" $folder "url" (include "pilothouse.url" (list . $folder))) -}}
{{- end -}}
{{- end -}}

{{/* What training reads must be on a mount, and its index needs a folder: run.data.indexFolder. */}}
{{- define "pilothouse.inputs" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- /* An input may be baked into the user's own image, but not into NVIDIA's. */ -}}
{{- $severity := hasPrefix "nvcr.io/nvidia/" $run.image | ternary "pilothouse.refuse" "pilothouse.notice" -}}
{{- $keys := list "checkpoint.loadFrom" "checkpoint.pretrained" "data.paths" "data.tokenizer" "validation.paths" "evaluation.taskFolder" "evaluation.reference" -}}
{{- if ne $run.engine "custom" }}{{ $keys = concat $keys (list "data.raw" "data.chat" "validation.sets" "weights" "finetune.source") }}{{ end -}}
{{- range $key := ternary list $keys $run.embedded -}}
  {{- $given := get $s $key -}}
  {{- range kindIs "slice" $given | ternary $given (list $given) -}}
    {{- $path := include "pilothouse.text" . | trim -}}
    {{- if eq $key "validation.sets" }}{{ $path = (splitn "=" 2 $path)._1 }}{{ end -}}
    {{- if and (hasPrefix "/" $path) (not (include "pilothouse.mountOf" (list $ $path))) -}}
      {{- include $severity (list $ "training.{} names {}, which is on no mount; add it to volumes.mounts, as in gs://bucket:/data" $key $path) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if and $s.entrypoint (not $run.embedded) (not (regexMatch "^/(opt|workload)/" $s.entrypoint)) (not (include "pilothouse.mountOf" (list . $s.entrypoint))) -}}
  {{- include "pilothouse.notice" (list . "training.entrypoint={} is on no mount, so it must be in the image" $s.entrypoint) -}}
{{- end -}}

{{- $index := get $s "data.indexFolder" -}}
{{- if not (and $run.preset (eq $run.task "pretrain")) -}}
{{- else if or (get $s "data.paths") (get $s "data.raw") -}}
  {{- $index = $index | default (empty $run.checkpoint.folder | ternary (include "pilothouse.inArtifacts" (list . "data-index")) (print $run.checkpoint.folder "/data-index")) -}}
  {{- if not (include "pilothouse.durable" (list . $index)) -}}
    {{- include "pilothouse.refuse" (list . "rank 0 builds the dataset's index and all ranks read it; put training.data.indexFolder on a writable bucket or PVC mount") -}}
  {{- end -}}
{{- else if and (eq $run.mode "train") (not (or (get $s "data.allowMock") (get $s "data.chat"))) -}}
  {{- include "pilothouse.refuse" (list . "training.mode=train would learn from mock data; set training.data.paths or training.data.raw, or training.data.allowMock=true for a rehearsal") -}}
{{- end -}}
{{- $_ := set $run "data" (dict "indexFolder" $index) -}}
{{- end -}}
