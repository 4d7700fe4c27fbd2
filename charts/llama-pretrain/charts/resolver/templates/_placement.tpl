{{/* Where pods may run: run.queue, run.sliceSize, the topology request, and pod.onGpus and pod.onCpus. */}}
{{- define "pilothouse.placement" -}}
{{- $run := .run }}{{ $values := .values -}}
{{- $_ := set $run "queue" ($values.queue | default "") -}}
{{- /* Kueue puts every other pod of the namespace in a queue of this name too, and that may cover only GPUs. */ -}}
{{- $_ := set .pod "allQueued" (eq $run.queue "default") -}}
{{- if and $values.priority (not $run.queue) -}}
  {{- include "pilothouse.refuse" (list . "priority={} is a Kueue setting and there is no queue; set queue, or use workload.priorityClassName" $values.priority) -}}
{{- else if and (not $run.queue) (gt (int $run.nodes) 1) (not $run.embedded) -}}
  {{- include "pilothouse.installNotice" (list . "there is no queue, so pods are scheduled one by one and topology requests are ignored; set queue (--queue)") -}}
{{- end -}}
{{- include "pilothouse.topology" . -}}

{{- $selector := deepCopy .pod.capacity.selector -}}
{{- with $run.platform.accelerator }}{{ $_ := set $selector "cloud.google.com/gke-accelerator" . }}{{ end -}}
{{- $given := dict -}}
{{- range list $values.nodeSelector $values.workload.nodeSelector -}}
  {{- range $label, $value := . }}{{ with include "pilothouse.text" $value }}{{ $_ := set $given $label . }}{{ end }}{{ end -}}
{{- end -}}
{{- $_ := mergeOverwrite $selector $given -}}
{{- range $label, $value := .pod.capacity.selector -}}
  {{- if ne (get $selector $label) $value }}{{ include "pilothouse.refuse" (list $ "nodeSelector sets {} to {}, and capacity sets it to {}; keep one" $label (get $selector $label) $value) }}{{ end -}}
{{- end -}}

{{- $lists := dict -}}
{{- range $key := list "targetNodepools" "targetNodes" "avoidNodes" }}{{ $_ := set $lists $key (get $values $key | include "pilothouse.words" | fromJsonArray) }}{{ end -}}
{{- $usable := uniq $lists.targetNodes -}}
{{- range $lists.avoidNodes }}{{ $usable = without $usable . }}{{ end -}}
{{- if and $lists.targetNodes (lt (len $usable) (int $run.nodes)) -}}
  {{- include "pilothouse.refuse" (list . "targetNodes leaves {} usable nodes and the run needs {}; list more, or lower workload.gpus" (len $usable) $run.nodes) -}}
{{- end -}}
{{- $expressions := list -}}
{{- range list (list "targetNodepools" "cloud.google.com/gke-nodepool" "In") (list "targetNodes" "kubernetes.io/hostname" "In") (list "avoidNodes" "kubernetes.io/hostname" "NotIn") -}}
  {{- if get $lists (first .) }}{{ $expressions = append $expressions (dict "key" (index . 1) "operator" (last .) "values" (get $lists (first .))) }}{{ end -}}
{{- end -}}
{{- $affinity := $values.affinity | default dict | deepCopy }}{{ $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- if $expressions -}}
  {{- /* Terms are alternatives, so each of the user's must carry our expressions. */ -}}
  {{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" (list dict) $affinity -}}
  {{- range $terms }}{{ $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $expressions) }}{{ end -}}
  {{- $_ := set $affinity "nodeAffinity" (set ($affinity.nodeAffinity | default dict) $required (dict "nodeSelectorTerms" $terms)) -}}
{{- end -}}
{{- $_ := set .pod "onGpus" (dict "nodeSelector" $selector "affinity" $affinity) -}}

{{- /* A stage without GPUs may go wherever the user allows, unless it needs the training nodes' disks. */ -}}
{{- range .pod.mounts }}{{ if .hostPath }}{{ $given = deepCopy $selector }}{{ end }}{{ end -}}
{{- $affinity = deepCopy $affinity }}{{ $preferred := "preferredDuringSchedulingIgnoredDuringExecution" -}}
{{- /* Only a tag of NVIDIA's is known to hold an image for each processor. Any other needs nodes like the training's. */ -}}
{{- if and $run.platform.accelerator (or (not .allocation.nemoRelease) (contains "@" $run.image)) -}}
  {{- $terms := list -}}
  {{- range $term := dig "nodeAffinity" $required "nodeSelectorTerms" (list dict) $affinity -}}
    {{- range $key, $value := dict "kubernetes.io/arch" $run.platform.arch "cloud.google.com/gke-accelerator" $run.platform.accelerator -}}
      {{- $all := append ($term.matchExpressions | default list) (dict "key" $key "operator" "In" "values" (list $value)) -}}
      {{- $terms = append $terms (set (deepCopy $term) "matchExpressions" $all) -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $affinity "nodeAffinity" (set ($affinity.nodeAffinity | default dict) $required (dict "nodeSelectorTerms" $terms)) -}}
{{- end -}}
{{- $preferences := append (dig "nodeAffinity" $preferred list $affinity) (include "pilothouse.withoutGpus" . | fromYaml) -}}
{{- $_ := set $affinity "nodeAffinity" (set ($affinity.nodeAffinity | default dict) $preferred $preferences) -}}
{{- $_ := set .pod "onCpus" (dict "nodeSelector" $given "affinity" $affinity) -}}
{{- end -}}

{{- define "pilothouse.withoutGpus" -}}
{weight: 100, preference: {matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: DoesNotExist}]}}
{{- end -}}

{{- define "pilothouse.topology" -}}
{{- $run := .run }}{{ $nodes := int $run.nodes -}}
{{- $rack := int $run.platform.nodesPerRack -}}
{{- $prefix := "kueue.x-k8s.io/podset-" -}}
{{- $sizeKey := print $prefix "slice-size" }}{{ $levelKey := print $prefix "slice-required-topology" -}}
{{- $request := dict -}}
{{- range $key, $value := .values.tasSettings.topologyRequest -}}
  {{- if not (hasPrefix "kueue.x-k8s.io/" $key) -}}
    {{- include "pilothouse.refuse" (list $ "tasSettings.topologyRequest has the key {}, which is no Kueue annotation; in --set, write its dots as \\." $key) -}}
  {{- end -}}
  {{- with include "pilothouse.text" $value }}{{ $_ := set $request $key . }}{{ end -}}
{{- end -}}
{{- $scopes := pick $request (print $prefix "required-topology") (print $prefix "preferred-topology") (print $prefix "unconstrained-topology") -}}
{{- if gt (len $scopes) 1 -}}
  {{- include "pilothouse.refuse" (list . "tasSettings.topologyRequest has {}; Kueue takes only one, so set the others to null" (keys $scopes | sortAlpha | join " and ")) -}}
{{- else if and (not $scopes) (ne $run.platform.name "local") (ne (dig "capacity" "type" "" $run) "flex-start") -}}
  {{- /* Flex-start nodes come after admission, so Google's queues for them have no topology, and refuse a request for one. */ -}}
  {{- $_ := set $request (print $prefix "preferred-topology") (gt $rack 1 | ternary "cloud.google.com/gce-topology-block" "kubernetes.io/hostname") -}}
{{- end -}}

{{- $size := 0 -}}
{{- if or (hasKey $request $sizeKey) (hasKey $request $levelKey) (and (gt $rack 1) (not $scopes) (ne $run.engine "probe")) -}}
  {{- /* The largest slice that fits a rack and divides the pods, if possible without cutting a group that talks over NVLink. */ -}}
  {{- $l := .sizes -}}
  {{- $group := gt $l.ep 1 | ternary (mul $l.ep $l.etp) (mul $l.tp $l.cp) -}}
  {{- $sizes := list }}{{ $whole := list -}}
  {{- range untilStep 1 (add1 $rack | int) 1 -}}
    {{- if not (mod $nodes .) -}}
      {{- $sizes = append $sizes . -}}
      {{- if not (mod (mul . $run.gpusPerNode) $group) }}{{ $whole = append $whole . }}{{ end -}}
    {{- end -}}
  {{- end -}}
  {{- if hasKey $request $sizeKey }}{{ $_ := set $run "sliceSizeGiven" true }}{{ end -}}
  {{- $text := get $request $sizeKey | default ($whole | default $sizes | last | toString) -}}
  {{- $level := get $request $levelKey | default "cloud.google.com/gce-topology-subblock" -}}
  {{- $size = atoi $text -}}
  {{- if or (lt $size 1) (mod $nodes (max $size 1)) -}}
    {{- include "pilothouse.problem" (list . "slice" "the slice size {} does not divide the {} pods, and Kueue would leave the rest waiting for ever; set {} to one of {}, or leave it out" $text $nodes $sizeKey (join ", " $sizes)) -}}
  {{- else if and (gt $rack 1) (gt $size $rack) (hasSuffix "subblock" $level) -}}
    {{- include "pilothouse.problem" (list . "slice in rack" "the slice size {} is more than the {} nodes of a rack; set {} to one of {}, or leave it out" $size $rack $sizeKey (join ", " $sizes)) -}}
  {{- end -}}
  {{- $_ := set $request $sizeKey (toString $size) }}{{ $_ := set $request $levelKey $level -}}
{{- end -}}
{{- if and (gt $rack 1) (gt $nodes $rack) (get $request (print $prefix "required-topology") | hasSuffix "subblock") -}}
  {{- include "pilothouse.problem" (list . "subblock" "{} pods cannot all be in one subblock, which is a rack of {} nodes; require cloud.google.com/gce-topology-block in tasSettings.topologyRequest" $nodes $rack) -}}
{{- end -}}
{{- $_ := set $run "sliceSize" $size -}}
{{- $_ := set $run "topology" $request -}}
{{- end -}}
