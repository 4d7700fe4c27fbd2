{{/* run.artifacts and run.checkpoint: where things are read and written, and whether that place lasts. */}}
{{- define "pilothouse.folders" -}}
{{- include "pilothouse.artifactFolder" . -}}
{{- include "pilothouse.checkpointFolder" . -}}
{{- end -}}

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

{{- define "pilothouse.artifactFolder" -}}
{{- $run := .run }}{{ $artifacts := .values.artifacts -}}
{{- $entry := .pod.env.ARTIFACT_DIR | default dict -}}
{{- $given := list $artifacts.folder .pod.bucketFolder $entry.value | compact -}}
{{- $folder := first $given | default "" -}}
{{- if and (gt (len $given) 1) (not $artifacts.folder) -}}
  {{- include "pilothouse.refuse" (list . "artifacts.bucket and the ARTIFACT_DIR entry of workload.envs both place the artifacts; keep one") -}}
{{- else if gt (len $given) 1 -}}
  {{- include "pilothouse.notice" (list . "artifacts.folder={} replaces {}" $folder (last $given)) -}}
{{- end -}}
{{- if or $artifacts.folder .pod.bucketFolder -}}
  {{- $_ := unset .pod.env "ARTIFACT_DIR" }}{{ $_ := set $run "userEnv" (without $run.userEnv "ARTIFACT_DIR") -}}
{{- end -}}

{{- $url := "" -}}
{{- if not $folder -}}
  {{- if or $run.profile.nsys $run.profile.pytorch $run.profile.memory $run.tensorboard -}}
    {{- include "pilothouse.notice" (list . "profiles and TensorBoard events go to the artifact folder and will be lost without one") -}}
  {{- end -}}
  {{- if not $entry.valueFrom -}}
    {{- include "pilothouse.notice" (list . "there is no artifact folder, so logs last only as long as the pods; set artifacts.bucket (--bucket)") -}}
  {{- end -}}
{{- else if or (not (hasPrefix "/" $folder)) (eq (clean $folder) "/") -}}
  {{- include "pilothouse.refuse" (list . "the artifact folder {} must be an absolute path below a mount; for a bucket, use artifacts.bucket" $folder) -}}
{{- else if not (include "pilothouse.durable" (list . $folder)) -}}
  {{- include "pilothouse.notice" (list . "the artifact folder {} is on no writable bucket or PVC, so it is lost with the pod" $folder) -}}
{{- else -}}
  {{- with include "pilothouse.mountOf" (list . $folder) -}}
    {{- $mount := index $.pod.mounts (int .) -}}
    {{- if $mount.bucket }}{{ $url = print "gs://" (printf "%s/%s/%s" $mount.bucket $mount.prefix (clean $folder | trimPrefix $mount.path) | clean) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- $every := include "pilothouse.seconds" (list . "artifacts.publishEvery" $artifacts.publishEvery) | int | default (ternary 1 30 $run.embedded) -}}
{{- $_ := set $run "artifacts" (dict "folder" $folder "url" $url "publishEveryS" $every) -}}
{{- end -}}

{{/* Takes (list CONTEXT NAME) and gives that folder inside the artifact folder, or nothing without one. */}}
{{- define "pilothouse.inArtifacts" -}}
{{- with (first .).run.artifacts.folder }}{{ print . "/" (last $) | clean }}{{ end -}}
{{- end -}}

{{- define "pilothouse.checkpointFolder" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- range $key := list "checkpoint.folder" "checkpoint.loadFrom" "checkpoint.pretrained" -}}
  {{- with get $s $key }}{{ $_ := set $s $key (replace "${ARTIFACT_DIR}" $run.artifacts.folder . | replace "${JOB_IDENTIFIER}" $run.name) }}{{ end -}}
  {{- if get $s $key | contains "${" -}}
    {{- include "pilothouse.refuse" (list $ "training.{}={} can hold only ${ARTIFACT_DIR} and ${JOB_IDENTIFIER}; write the rest out" $key (get $s $key)) -}}
  {{- end -}}
{{- end -}}
{{- if and (eq $run.mode "train") (hasKey $s "checkpoint.loadFrom") (not (get $s "checkpoint.loadFrom")) -}}
  {{- include "pilothouse.refuse" (list . "with loading turned off, every restart would begin at step 0; remove that override, and start afresh with another training.checkpoint.folder") -}}
{{- end -}}
{{- $checkpoint := dict "loadFrom" (get $s "checkpoint.loadFrom") "pretrained" (get $s "checkpoint.pretrained") -}}
{{- if .pod.saves -}}
  {{- $folder := get $s "checkpoint.folder" | default (include "pilothouse.inArtifacts" (list . "checkpoints")) -}}
  {{- if not (include "pilothouse.durable" (list . $folder)) -}}
    {{- include "pilothouse.refuse" (list . "{} needs durable checkpoint storage, and {}; set artifacts.bucket (--bucket), or put training.checkpoint.folder on a bucket or PVC mount" (eq $run.mode "train" | ternary "training.mode=train" "saving") (empty $folder | ternary "there is no folder for it" (print $folder " is on no writable bucket or PVC"))) -}}
  {{- end -}}
  {{- $interval := min (div 1800 $run.resilience.stepTimeS) (div $run.steps 10) | max 1 -}}
  {{- $keep := dig "checkpoint.keep" 3 $s | int -}}
  {{- if has $keep (list 0 1) -}}
    {{- include "pilothouse.refuse" (list . "training.checkpoint.keep={} could delete the last good checkpoint while the next is being written; keep at least 2, or -1 for all" $keep) -}}
  {{- end -}}
  {{- $_ := merge $checkpoint (dict "folder" $folder "interval" (dig "checkpoint.interval" $interval $s | int) "keep" $keep "reshardable" (dig "checkpoint.reshardable" false $s)) -}}
{{- else -}}
  {{- range $key := list "checkpoint.keep" "checkpoint.reshardable" -}}
    {{- if get $s $key }}{{ include "pilothouse.refuse" (list $ "training.{} is set but nothing is saved; set training.checkpoint.interval or training.mode=train" $key) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- range $key := list "checkpoint.loadFrom" "checkpoint.pretrained" }}{{ include "pilothouse.needsMount" (list $ $key (get $s $key)) }}{{ end -}}
{{- $_ := set $run "checkpoint" $checkpoint -}}
{{- end -}}

{{/* Takes (list CONTEXT KEY PATH). An input may be baked into the user's own image, but not into NVIDIA's. */}}
{{- define "pilothouse.needsMount" -}}
{{- $ctx := first . -}}
{{- if and (last .) (not $ctx.run.embedded) (not (include "pilothouse.mountOf" (list $ctx (last .)))) -}}
  {{- $severity := hasPrefix "nvcr.io/nvidia/" $ctx.run.image | ternary "pilothouse.refuse" "pilothouse.notice" -}}
  {{- include $severity (list $ctx "training.{} names {}, which is on no mount; add it to volumes.gcsMounts or volumes.pvcMounts" (index . 1) (last .)) -}}
{{- end -}}
{{- end -}}
