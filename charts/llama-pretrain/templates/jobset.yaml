{{- include "pilothouse.programme" . -}}
{{- range $root := .Values.phaseRoots | default (list .) }}
{{- $run := .Values.resolved.run -}}
{{- /* The annotations of a chain are those of pilothouse_pod/records/chain.py. */ -}}
{{- $gate := "kueue.x-k8s.io/admission-gated-by" -}}
{{- range $stage := $run.stages -}}
{{- $labels := dict }}{{ $annotations := dict "pilothouse/artifacts" ($run.artifacts.url | default $run.artifacts.folder) -}}
{{- /* A queue's flavors are GPU nodes, so a stage without GPUs goes round it. */ -}}
{{- $queued := and $run.queue (or $stage.trains $stage.gpusPerNode) (not (and $stage.trains $root.HasTrained)) -}}
{{- range $key, $value := dict "queue-name" $run.queue "priority-class" $root.Values.priority "max-exec-time-seconds" $run.resilience.timeLimitS "prebuilt-workload-name" (and (eq $stage.jobset $run.name) $root.Values.prebuiltWorkload) -}}
  {{- if and $queued $value }}{{ $_ := set $labels (print "kueue.x-k8s.io/" $key) (toString $value) }}{{ end -}}
{{- end -}}
{{- with and $stage.gpusPerNode $root.Values.dwsSettings.maxRunDurationSeconds }}{{ $_ := set $annotations "provreq.kueue.x-k8s.io/maxRunDurationSeconds" (int . | toString) }}{{ end -}}
{{- if $root.Values.resolved.pod.chained }}{{ $_ := merge $annotations (dict "pilothouse/chain" (join "," $root.Values.resolved.pod.jobSets) $gate "pilothouse.dev/chain") }}{{ end -}}
{{- with get ($root.After | default dict) $stage.name }}{{ $_ := set $annotations "pilothouse/after" . }}{{ end -}}
{{- if and $root.Phase $queued $stage.trains -}}
  {{- $network := $root.Values.network -}}
  {{- $_ := set $annotations "pilothouse/hand-over" (printf "%s:%d" (include "pilothouse.firstPod" (list $root $stage)) ($network.masterPort | default 6002 | add 3)) -}}
{{- end -}}
{{- /* An upgrade leaves alone what Kueue, the controller and `pause` have written. */ -}}
{{- $live := include "pilothouse.liveJobSet" (list $root $stage.jobset) | fromJson -}}
{{- if $live -}}
  {{- $annotations = merge (omit $annotations $gate) (pick $live.metadata.annotations $gate) -}}
  {{- $labels = merge (pick $live.metadata.labels "kueue.x-k8s.io/prebuilt-workload-name") (omit $labels "kueue.x-k8s.io/prebuilt-workload-name") -}}
{{- end }}
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: {{ quote $stage.jobset }}
  namespace: {{ quote $run.namespace }}
  {{- include "pilothouse.marked" (list $root $labels $annotations) | nindent 2 }}
{{- if $live }}
spec: {{ omit $live.spec (empty $queued | ternary "" "suspend") | toJson | include "pilothouse.escaped" }}
{{- else }}
spec:
  {{- /* In a queue, Kueue's webhook suspends it. */}}
  {{- if and $root.Values.resolved.pod.chained (not $queued) }}
  suspend: true
  {{- end }}
  {{- get $root.Values.resolved.pod.jobSetSpecs $stage.name | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
