{{/* run.capacity, and pod.capacity: the labels and taints of the nodes that it gives. */}}
{{- define "pilothouse.capacity" -}}
{{- $run := .run }}{{ $given := .values.capacity }}{{ $table := .root.Subcharts.resolver.Files.Get "data/capacity.yaml" | fromYaml -}}
{{- $name := include "pilothouse.text" $given.reservation | trim -}}
{{- $type := $given.type | default (empty $name | ternary "" "reservation") -}}
{{- $queuedS := .values.dwsSettings.maxRunDurationSeconds | default 0 | int -}}
{{- $leaseS := include "pilothouse.seconds" (list . "capacity.lease" $given.lease) | int -}}
{{- $longestS := (get $table "flex-start").longestLeaseS | int -}}
{{- $offered := .platform.capacityTypes | default (keys $table) -}}
{{- if and $type (not (has $type $offered)) -}}
  {{- include "pilothouse.refuse" (list . "capacity.type={}: Google offers {} only by {}; use that, or another platform" $type $run.platform.name (join " or " $offered)) -}}
{{- else if and $name (ne $type "reservation") -}}
  {{- include "pilothouse.refuse" (list . "capacity.type={} cannot draw on capacity.reservation={}; keep one" $type $name) -}}
{{- else if and (eq $type "reservation") (not $name) -}}
  {{- include "pilothouse.refuse" (list . "capacity.type=reservation needs capacity.reservation; `gcloud compute reservations list` has the names") -}}
{{- else if and $name (not (regexMatch "^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$" $name)) -}}
  {{- include "pilothouse.refuse" (list . "capacity.reservation={} is not a reservation's name; write it in lower case, without its project or block. targetNodepools chooses among blocks" $name) -}}
{{- else if and $queuedS $type (ne $type "flex-start") -}}
  {{- include "pilothouse.refuse" (list . "dwsSettings.maxRunDurationSeconds asks for flex-start, and capacity.type is {}; keep one" $type) -}}
{{- else if and $leaseS (ne $type "flex-start") (not $queuedS) -}}
  {{- include "pilothouse.refuse" (list . "capacity.lease={} is for flex-start nodes; set capacity.type=flex-start" $given.lease) -}}
{{- else if and $leaseS $queuedS (ne $leaseS $queuedS) -}}
  {{- include "pilothouse.refuse" (list . "capacity.lease={} and dwsSettings.maxRunDurationSeconds={} both give the lease; keep the second" $given.lease $queuedS) -}}
{{- else if and (or $type $leaseS) (gt (max $leaseS $queuedS) (int64 $longestS)) -}}
  {{- include "pilothouse.refuse" (list . "a flex-start lease of {} s is more than GKE's {} (7 days); ask for less. In train mode the run goes on with the next lease" (max $leaseS $queuedS) $longestS) -}}
{{- else if and $queuedS $type (not .values.queue) -}}
  {{- include "pilothouse.refuse" (list . "dwsSettings.maxRunDurationSeconds={} is read by Kueue, and there is no queue; set queue, or use capacity.lease" $queuedS) -}}
{{- else if and $queuedS (not (has "flex-start" $offered)) -}}
  {{- include "pilothouse.notice" (list . "dwsSettings asks for flex-start capacity, which Google does not offer for {}" $run.platform.name) -}}
{{- end -}}

{{- $row := get $table $type | default dict }}{{ $pod := dict "selector" dict "taints" list -}}
{{- with $row.label }}{{ $_ := set $pod.selector (print "cloud.google.com/" .) ($name | default "true") }}{{ end -}}
{{- range $row.taints | default (empty $queuedS | ternary list (list "gke-queued")) }}{{ $_ := set $pod "taints" (append $pod.taints (print "cloud.google.com/" .)) }}{{ end -}}
{{- $_ := set .pod "capacity" $pod -}}

{{- $capacity := dict "type" ($type | default (and $queuedS (has "flex-start" $offered) | empty | ternary "" "flex-start")) -}}
{{- with $row.preemptionsPerNodeDay -}}
  {{- $_ := set $capacity "preemptionsPerNodeDay" . -}}
  {{- include "pilothouse.notice" (list $ "a pod on Spot gets 15 s when its node is taken, {}" ($.pod.saves | ternary "so no save is promised then: the run goes back to its last checkpoint" "and this run saves nothing, so it would start again from step 0; training.mode=train resumes")) -}}
{{- end -}}
{{- if and (eq $capacity.type "flex-start") .pod.saves -}}
  {{- /* Ten minutes are for what passed before the node's kernel started, and for GKE to drain it. */ -}}
  {{- $lease := min ($leaseS | default $queuedS | default $longestS) $longestS }}{{ $margin := add $run.resilience.graceS 600 -}}
  {{- if gt $lease $margin -}}
    {{- $_ := set $capacity "stopAtUptimeS" (sub $lease $margin) -}}
  {{- else -}}
    {{- include "pilothouse.notice" (list . "a lease of {} s is shorter than the {} s kept for the last save, so there is none; ask for more, or lower resilience.saveTimeout" $lease $margin) -}}
  {{- end -}}
{{- end -}}
{{- if $capacity.type }}{{ $_ := set $run "capacity" $capacity }}{{ end -}}
{{- end -}}
