{{/* run.artifacts: where things are read and written, and whether that place lasts. */}}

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
{{- else if and (gt (len $given) 1) (not .run.embedded) -}}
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
  {{- $url = include "pilothouse.url" (list . $folder) -}}
{{- end -}}
{{- $every := include "pilothouse.seconds" (list . "artifacts.publishEvery" $artifacts.publishEvery) | int | default (ternary 1 30 $run.embedded) -}}
{{- $_ := set $run "artifacts" (dict "folder" $folder "url" $url "publishEveryS" $every) -}}
{{- end -}}

{{/* Takes (list CONTEXT NAME) and gives that folder inside the artifact folder, or nothing without one. */}}
{{- define "pilothouse.inArtifacts" -}}
{{- with (first .).run.artifacts.folder }}{{ print . "/" (last $) | clean }}{{ end -}}
{{- end -}}

{{/* Takes (list CONTEXT KEY PATH). An input may be baked into the user's own image, but not into NVIDIA's. */}}
{{- define "pilothouse.needsMount" -}}
{{- $ctx := first . -}}
{{- if and (last .) (not $ctx.run.embedded) (not (include "pilothouse.mountOf" (list $ctx (last .)))) -}}
  {{- $severity := hasPrefix "nvcr.io/nvidia/" $ctx.run.image | ternary "pilothouse.refuse" "pilothouse.notice" -}}
  {{- include $severity (list $ctx "training.{} names {}, which is on no mount; add it to volumes.gcsMounts or volumes.pvcMounts" (index . 1) (last .)) -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT PATH). On the user's own machine, a relative path starts from where they ran the command. */}}
{{- define "pilothouse.local" -}}
{{- $ctx := first . }}{{ $path := include "pilothouse.text" (last .) }}{{ $here := $ctx.values.workingFolder -}}
{{- if and $path $here $ctx.run.embedded (not (regexMatch "^(/|[a-z0-9]+://)" $path)) }}{{ clean (print $here "/" $path) }}{{ else }}{{ $path }}{{ end -}}
{{- end -}}
