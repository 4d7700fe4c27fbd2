{{/* run.platform: the row of data/platforms.yaml. */}}
{{- define "pilothouse.platform" -}}
{{- $wanted := .values.platform | default "a4x" | include "pilothouse.bare" | trimPrefix "nvidia" -}}
{{- $table := .root.Subcharts.resolver.Files.Get "data/platforms.yaml" | fromYaml -}}
{{- range $name, $row := $table -}}
  {{- if has $wanted (append $row.aliases (replace "-" "" $name)) -}}
    {{- $_ := set $ "platform" $row -}}
    {{- $_ := set $.run "platform" (set (omit $row "aliases" "linkGbPerS" "hostMemoryGb" "passMarkGbPerS" "capacityTypes" "plugin") "name" $name) -}}
  {{- end -}}
{{- end -}}
{{- $_ := set .run "embedded" (or (eq (dig "platform" "name" "" .run) "local") (not (empty .values.embedded))) -}}
{{- if not .run.platform -}}
  {{- include "pilothouse.refuse" (list . "platform={} is not supported; use one of {}" .values.platform (keys $table | sortAlpha | join ", ")) -}}
{{- else if eq $wanted "h100" -}}
  {{- include "pilothouse.notice" (list . "platform={} selects a3ultra, whose H200 GPUs run NVIDIA's h100 presets; for the H100s of A3 Mega, use platform=a3mega" .values.platform) -}}
{{- end -}}
{{- end -}}

{{/* run.gpus, run.nodes and run.gpusPerNode. */}}
{{- define "pilothouse.nodes" -}}
{{- $platform := .run.platform -}}
{{- $perNode := .values.workload.gpusPerNode | default $platform.gpusPerNode | int -}}
{{- if and (ne $platform.name "local") (ne $perNode (int $platform.gpusPerNode)) -}}
  {{- include "pilothouse.refuse" (list . "workload.gpusPerNode={}: a pod must take all {} GPUs of an {} node; leave it unset" $perNode $platform.gpusPerNode $platform.name) -}}
{{- end -}}
{{- range $kind := list "limits" "requests" -}}
  {{- if dig $kind "nvidia.com/gpu" nil ($.values.workload.resources | default dict) -}}
    {{- include "pilothouse.refuse" (list $ "workload.resources.{} sets nvidia.com/gpu, which the chart derives; use workload.gpus" $kind) -}}
  {{- end -}}
{{- end -}}
{{- $default := dig "preset" "gpus" 256 .run -}}
{{- if or (has .run.engine (list "smoke" "probe")) (and (eq .run.engine "custom") (eq $platform.name "local")) }}{{ $default = mul 2 $perNode }}{{ end -}}
{{- $gpus := .values.workload.gpus | default $default | int -}}
{{- if and (gt $gpus $perNode) (mod $gpus $perNode) -}}
  {{- include "pilothouse.problem" (list . "nodes" "workload.gpus={} does not fill {}-GPU nodes; use {}" $gpus $perNode (include "pilothouse.nearestMultiples" (list $gpus $perNode))) -}}
{{- end -}}
{{- $nodes := div (add $gpus $perNode -1) $perNode -}}
{{- if gt $nodes 100000 -}}
  {{- include "pilothouse.refuse" (list . "workload.gpus={} needs more than the 100,000 pods that an indexed Job allows; use fewer" $gpus) -}}
{{- end -}}
{{- $_ := merge .run (dict "gpus" $gpus "nodes" $nodes "gpusPerNode" (min $gpus $perNode)) -}}
{{- end -}}

{{/* run.image, and allocation.nemoRelease if it is one of NVIDIA's. */}}
{{- define "pilothouse.image" -}}
{{- $run := .run -}}
{{- $tag := eq $run.engine "nemo2" | ternary "25.09" .root.Chart.AppVersion -}}
{{- /* The first image with Megatron-Bridge 0.8.0, and so with DPO. */ -}}
{{- $withDpo := "26.12" }}{{ $followsDpo := dig "phase" "followsDpo" false $run -}}
{{- $needsDpo := and (or (eq $run.task "dpo") $followsDpo) (eq $run.engine "bridge") -}}
{{- if $needsDpo }}{{ $tag = $withDpo }}{{ end -}}
{{- $_ := set $run "image" (include "pilothouse.text" .values.workload.image | trim | default (print "nvcr.io/nvidia/nemo:" $tag)) -}}
{{- if regexMatch "\\s" $run.image }}{{ include "pilothouse.refuse" (list . "workload.image=\"{}\" has a space in it; write REGISTRY/NAME:TAG" $run.image) }}{{ end -}}
{{- $_ := set .allocation "nemoRelease" (regexFind "/nvidia/nemo:[0-9]{2}\\.[0-9]{2}" $run.image | trimPrefix "/nvidia/nemo:") -}}
{{- /* With PYTHONPATH the run may bring a newer library, and then the pod checks it. */ -}}
{{- if and $needsDpo .allocation.nemoRelease (lt .allocation.nemoRelease $withDpo) (not (has "PYTHONPATH" ($run.userEnv | default list))) -}}
  {{- include "pilothouse.refuse" (list . "{} needs Megatron-Bridge 0.8.0, and workload.image={} has an older one; use NeMo {} or later, or unset workload.image" (ternary "reading the checkpoint of a DPO phase" "training.task=dpo" $followsDpo) $run.image $withDpo) -}}
{{- end -}}
{{- end -}}
