{{/*
Where a cluster scores the run's checkpoints. pod.evaluator has:
  gpus, queue, nodeSelector, affinity   of the pod that exports and scores
  waits     no place apart from the run is known, so it starts only when all of the release's JobSets have ended
  reference the mount of training.evaluation.reference, if it needs one
  notices   which `pilothouse.seal` adds to the run, so that they restart no training
*/}}
{{- define "pilothouse.evaluator" -}}
{{- $run := .run }}{{ $given := .values.evaluator | default dict -}}
{{- /* A release that only prepares or exports carries the run's tasks along. */ -}}
{{- $hasWork := or $given.arguments (dig "finetune.train" true .settings) -}}
{{- if and $hasWork (get .settings "evaluation.tasks") $run.checkpoint.folder (not $run.embedded) (not .settings.dryRun) -}}
  {{- $pool := $given.nodePool | default "" }}{{ $queue := $given.queue | default "" -}}
  {{- $said := dict "run" (dict "notices" list) -}}
  {{- $place := dict "waits" (not (or $pool $queue)) "queue" $queue "nodeSelector" dict "affinity" dict -}}
  {{- if not $place.waits -}}
    {{- include "pilothouse.evaluatorApart" (list . $place $pool) -}}
  {{- else -}}
    {{- $_ := mergeOverwrite $place (deepCopy .pod.onGpus) (dict "queue" $run.queue) -}}
    {{- if not $given.arguments -}}
      {{- include "pilothouse.notice" (list $said "NO benchmark is scored until all training has ended, and every checkpoint that waits for a score is kept until then; to score during the training, set evaluator.nodePool, here or in the site file, to a pool of GPU nodes that the run does not use") -}}
    {{- end -}}
  {{- end -}}
  {{- include "pilothouse.evaluatorSize" (list . $place $said) -}}
  {{- include "pilothouse.evaluatorInputs" (list . $place) -}}
  {{- $_ := set $place "notices" $said.run.notices }}{{ $_ := set .pod "evaluator" $place -}}
  {{- /* `pilothouse evaluate` gives the values of an export, whose one stage this replaces. */ -}}
  {{- if and $given.arguments (eq (len $run.stages) 1) (eq (first $run.stages).name "export") -}}
    {{- $_ := mergeOverwrite (first $run.stages) (dict "name" "evaluate" "gpusPerNode" $place.gpus) }}{{ $_ := set $run "queue" $place.queue -}}
  {{- else if $given.arguments -}}
    {{- include "pilothouse.refuse" (list . "evaluator.arguments is set by `pilothouse evaluate`; unset it") -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/*
Takes (list CONTEXT PLACE POOL). Any node that the run could use may be its spare. So whatever the pool or the queue holds,
the pod needs a node with another kind of GPU, or one outside targetNodepools.
*/}}
{{- define "pilothouse.evaluatorApart" -}}
{{- $ctx := first . }}{{ $place := index . 1 }}{{ $pool := last . }}{{ $selector := $ctx.pod.onGpus.nodeSelector -}}
{{- $poolKey := "cloud.google.com/gke-nodepool" }}{{ $kindKey := "cloud.google.com/gke-accelerator" }}{{ $terms := list -}}
{{- $pools := include "pilothouse.words" $ctx.values.targetNodepools | fromJsonArray -}}
{{- range $key, $own := dict $kindKey (get $selector $kindKey | list | compact) $poolKey $pools }}{{ if $own -}}
  {{- $terms = append $terms (dict "matchExpressions" (list (dict "key" $key "operator" "NotIn" "values" $own))) -}}
{{- end }}{{ end -}}
{{- if and $pool (or (has $pool $pools) (eq $pool (get $selector $poolKey))) -}}
  {{- include "pilothouse.refuse" (list $ctx "evaluator.nodePool={} is a pool that the run trains in; name another, or unset it to score when the training has ended" $pool) -}}
{{- else if and $place.queue (eq $place.queue $ctx.run.queue) -}}
  {{- include "pilothouse.refuse" (list $ctx "evaluator.queue={} is the run's own, whose quota and spare the run needs; name a queue of other nodes, or unset it" $place.queue) -}}
{{- else if and $ctx.pod.allQueued (not $place.queue) -}}
  {{- include "pilothouse.refuse" (list $ctx "with queue=default, Kueue would put the pod of evaluator.nodePool={} in the run's own queue; set evaluator.queue to one that has that pool's nodes" $pool) -}}
{{- else if not $terms -}}
  {{- include "pilothouse.refuse" (list $ctx "the run may use any node, so none is apart from it for evaluator.nodePool or evaluator.queue; name the run's own pools in targetNodepools") -}}
{{- end -}}
{{- with $pool }}{{ $_ := set $place.nodeSelector $poolKey . }}{{ end -}}
{{- $_ := set $place "affinity" (dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms))) -}}
{{- end -}}

{{/* Takes (list CONTEXT PLACE). A reference in a bucket that the run does not mount gets a mount in this pod alone. */}}
{{- define "pilothouse.evaluatorInputs" -}}
{{- $ctx := first . }}{{ $reference := get $ctx.settings "evaluation.reference" | include "pilothouse.text" | trim -}}
{{- $isMounted := false }}{{ range $ctx.run.buckets }}{{ if hasPrefix (print . "/") (print $reference "/") }}{{ $isMounted = true }}{{ end }}{{ end -}}
{{- if and (hasPrefix "gs://" $reference) (not $isMounted) -}}
  {{- $mount := include "pilothouse.bucket" (list $ctx "training.evaluation.reference" $reference) | fromJson -}}
  {{- $_ := set $mount "options" (empty $mount.prefix | ternary list (list (print "only-dir=" $mount.prefix))) -}}
  {{- $_ := set (last .) "reference" (merge $mount (dict "name" "reference" "path" "/workload/reference" "readOnly" true "written" true)) -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT PLACE SAID). The weights, at two bytes each, may fill four fifths of a memory. */}}
{{- define "pilothouse.evaluatorSize" -}}
{{- $ctx := first . }}{{ $place := index . 1 }}{{ $isOwnKind := $place.waits }}{{ $platform := $ctx.platform -}}
{{- $weightsGb := dig "model" "totalParams" 0 $ctx.run | mulf 2e-9 | ceil | int -}}
{{- $gpuGb := ternary ($platform.memoryGb | default 80) 80 $isOwnKind | int }}{{ $most := int $platform.gpusPerNode -}}
{{- $gpus := $most -}}
{{- range list 4 2 1 }}{{ if and (lt . $most) (le (mul $weightsGb 5) (mul . $gpuGb 4)) }}{{ $gpus = . }}{{ end }}{{ end -}}
{{- $gpus = ($ctx.values.evaluator | default dict).gpus | default $gpus | int -}}
{{- $restGb := sub $weightsGb (div (mul $gpus $gpuGb 4) 5) | max 0 -}}
{{- if and $isOwnKind (gt $gpus $most) -}}
  {{- include "pilothouse.refuse" (list $ctx "evaluator.gpus={} is more than the {} of one {} node, and lm-eval uses one node; lower it, or name larger nodes in evaluator.nodePool" $gpus $most $ctx.run.platform.name) -}}
{{- else if and $isOwnKind $platform.hostMemoryGb (gt (mul $restGb 5) (mul $platform.hostMemoryGb 4)) -}}
  {{- include "pilothouse.refuse" (list $ctx "lm-eval scores on one node, and the model's {} GB do not fit in {} GPUs and the memory of one {} node; name larger nodes in evaluator.nodePool, or unset training.evaluation.tasks" $weightsGb $gpus $ctx.run.platform.name) -}}
{{- else if $restGb -}}
  {{- include "pilothouse.notice" (list (last .) "the model's {} GB do not fit in {} GPUs of {} GB, so lm-eval keeps about {} GB in the node's own memory, and is slower; evaluator.nodePool and evaluator.gpus can name a larger node" $weightsGb $gpus $gpuGb $restGb) -}}
{{- end -}}
{{- $_ := set $place "gpus" $gpus -}}
{{- end -}}

{{/* The pod that exports and scores, as JSON. Takes (list ROOT STAGE). The keeper watches only pods with `part-of`. */}}
{{- define "pilothouse.evaluatorPod" -}}
{{- $root := first . }}{{ $ours := $root.Values.resolved.pod }}{{ $place := $ours.evaluator }}{{ $mounts := $ours.mounts -}}
{{- with $place.reference }}{{ $_ := set $ours "mounts" (append $mounts .) }}{{ end -}}
{{- $pod := include "pilothouse.pod" . | fromYaml }}{{ $container := first $pod.spec.containers }}{{ $_ := set $ours "mounts" $mounts -}}
{{- with $place.reference }}{{ $_ := set $container "env" (append $container.env (dict "name" "PILOTHOUSE_REFERENCE_DIR" "value" .path)) }}{{ end -}}
{{- $_ := unset $pod.metadata.labels "app.kubernetes.io/part-of" -}}
{{- $_ := set $container "command" (concat (list "python3" "/workload/runtime/pilothouse_pod" "evaluate") (($root.Values.evaluator | default dict).arguments | default list)) -}}
{{- /* The export's one process meets itself there, and a plain Job's pod has no name in DNS. */ -}}
{{- range $container.env }}{{ if eq .name "MASTER_ADDR" }}{{ $_ := set . "value" "127.0.0.1" }}{{ end }}{{ end -}}
{{- /* A queue may cover nothing but GPUs. */ -}}
{{- $_ := set $container "resources" (pick $container.resources "limits") -}}
{{- $_ := set $container.resources "limits" (pick ($container.resources.limits | default dict) "nvidia.com/gpu") -}}
{{- if not $place.queue }}{{ $_ := set $container.resources "requests" (dict "cpu" 1 "memory" "8Gi") }}{{ end -}}
{{- $spec := omit $pod.spec "priorityClassName" "nodeSelector" "affinity" -}}
{{- range $key, $value := pick $place "nodeSelector" "affinity" }}{{ if $value }}{{ $_ := set $spec $key $value }}{{ end }}{{ end -}}
{{- $_ := set $spec "terminationGracePeriodSeconds" 30 -}}
{{- set $pod "spec" $spec | toJson | include "pilothouse.escaped" -}}
{{- end -}}

{{/* What the controller makes, as JSON: see pilothouse_pod/stages/evaluator.py. It takes the root. */}}
{{- define "pilothouse.evaluatorObjects" -}}
{{- $run := .Values.resolved.run }}{{ $pod := .Values.resolved.pod }}{{ $place := $pod.evaluator }}{{ $name := print $run.name "-evaluation" -}}
{{- $scorer := include "pilothouse.evaluatorPod" (list . (dict "name" "evaluate" "jobset" $name "nodes" 1 "gpusPerNode" $place.gpus)) | fromJson -}}
{{- $container := first $scorer.spec.containers }}{{ $ours := list -}}
{{- range $container.env -}}
  {{- if and (eq .name "JOB_UUID") (not (hasKey $pod.env .name)) }}{{ $_ := set . "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.annotations['pilothouse/training-uid']")) }}{{ end -}}
  {{- if has .name (list "JOB_UUID" "PILOTHOUSE_STAGE" "PILOTHOUSE_ALLOCATION_FILE") }}{{ $ours = append $ours . }}{{ end -}}
{{- end -}}
{{- $labels := deepCopy $scorer.metadata.labels }}{{ $notes := dict }}{{ $watcher := deepCopy $scorer -}}
{{- with $place.queue }}{{ $_ := set $labels "kueue.x-k8s.io/queue-name" . }}{{ end -}}
{{- with and $place.waits .Values.dwsSettings.maxRunDurationSeconds }}{{ $_ := set $notes "provreq.kueue.x-k8s.io/maxRunDurationSeconds" (int . | toString) }}{{ end -}}
{{- /* This ends one that hangs. One that was only slow has scored some steps, and another goes on at once. */ -}}
{{- $_ := set $scorer.spec "activeDeadlineSeconds" 172800 -}}
{{- $job := dict "apiVersion" "batch/v1" "kind" "Job" "metadata" (dict "name" $name "labels" $labels "annotations" $notes) "spec" (dict "backoffLimit" 0 "template" $scorer) -}}

{{- $spec := omit $watcher.spec "nodeSelector" "affinity" "hostIPC" }}{{ $unused := list "launcher" "config" "scratch" "shared-memory" "reference" -}}
{{- range $pod.mounts }}{{ if .hostPath }}{{ $unused = append $unused .name }}{{ end }}{{ end -}}
{{- $volumes := list }}{{ range $spec.volumes }}{{ if not (has .name $unused) }}{{ $volumes = append $volumes . }}{{ end }}{{ end -}}
{{- $mounts := list }}{{ range $container.volumeMounts }}{{ if not (has .name $unused) }}{{ $mounts = append $mounts (set (deepCopy .) "readOnly" true) }}{{ end }}{{ end -}}
{{- $lister := dict "name" "workload" "image" (include "pilothouse.smallImage" .) "env" $ours "volumeMounts" $mounts "terminationMessagePolicy" "FallbackToLogsOnError" -}}
{{- $_ := set $lister "command" (list "python3" "-B" "-u" "/workload/runtime/pilothouse_pod" "backlog") -}}
{{- $_ := set $lister "resources" (ternary (dict "limits" (dict "nvidia.com/gpu" 0)) (dict "requests" (dict "cpu" "10m" "memory" "64Mi")) $pod.allQueued) -}}
{{- /* Kueue does not swap a node on which any pod of the namespace is still running. */ -}}
{{- $affinity := or $place.waits $pod.allQueued | ternary dict (deepCopy $place.affinity) -}}
{{- $_ := merge $affinity (dict "nodeAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" (list (include "pilothouse.withoutGpus" . | fromYaml)))) -}}
{{- $_ := set $spec "volumes" $volumes }}{{ $_ := set $spec "containers" (prepend (rest $spec.containers) $lister) }}{{ $_ := set $spec "affinity" $affinity -}}
{{- $_ := set $spec "restartPolicy" "Always" }}{{ $_ := set $spec "terminationGracePeriodSeconds" 1 -}}
{{- $_ := set $watcher.metadata "name" (print $run.name "-backlog") }}{{ $_ := set $watcher.metadata.annotations "cluster-autoscaler.kubernetes.io/safe-to-evict" "true" -}}
{{- dict "waits" $place.waits "job" $job "pod" (dict "apiVersion" "v1" "kind" "Pod" "metadata" $watcher.metadata "spec" $spec) | toJson -}}
{{- end -}}

{{- define "pilothouse.smallImage" }}{{ (.Values.controller | default dict).image | default "python:3.12-slim" }}{{ end -}}

{{/* Takes the root, and gives text if the controller makes the pods that score this run. */}}
{{- define "pilothouse.isEvaluated" -}}
{{- if and .Values.resolved.pod.evaluator (not (.Values.evaluator | default dict).arguments) }}yes{{ end -}}
{{- end -}}
