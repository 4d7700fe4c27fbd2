{{/*
Works out what Kubernetes needs into `.Values.resolved`, once per render, and fails with every mistake that it finds.
All else about the training is decided by `resolve()` in pilothouse_pod/spec/, from the allocation.

Each step takes the same context and adds to it:
  allocation  what `resolve()` is given; `Allocation` in spec/allocation.py describes it
  run         the part of the allocation that goes into the run as it is; `Run` in spec/run.py describes it
  platform    the whole row of data/platforms.yaml
  pod         what only the templates need
  settings    the user's training settings by dotted key, overrides included
  sizes       the layout and batch, for the checks here
  hasBadLayout  whether those checks found a problem
  errors      mistakes that no render survives; layout problems are in run.problems
*/}}
{{- define "pilothouse.resolve" -}}
{{- if not .Values.resolved -}}
  {{- $run := dict "name" .Release.Name "namespace" .Release.Namespace "version" .Chart.Version "notices" list "problems" list -}}
  {{- $ctx := dict "root" $ "values" .Values "errors" list "pod" dict "settings" dict "run" $run "allocation" (dict "run" $run) -}}
  {{- /* Helm deletes a key that is set to null, even a whole section. */ -}}
  {{- range list "training" "workload" "artifacts" "volumes" "network" "tasSettings" "dwsSettings" "capacity" "resilience" "checks" "probe" "notify" "metrics" "site" -}}
    {{- $_ := set $.Values . (get $.Values . | default dict) -}}
  {{- end -}}
  {{- if .Values.phases }}{{ include "pilothouse.refuse" (list $ctx "phases makes this several runs, and this command takes one; add --set phases=null") }}{{ end -}}
  {{- with .Values.phase }}{{ $_ := set $run "phase" (deepCopy .) }}{{ end -}}
  {{- /* All else builds on these three, so a mistake in one of them ends the work. */ -}}
  {{- range list "platform" "settings" "preset" }}{{ if not $ctx.errors }}{{ include (print "pilothouse." .) $ctx }}{{ end }}{{ end -}}
  {{- if not $ctx.errors -}}
    {{- range list "nodes" "environment" "image" "sizes" "layoutChecks" "network" "plugin" "mounts" "deadlines" "capacity" "artifactFolder" "checkpointFolder" "inputs" "stages" "placement" "evaluator" "files" "secrets" "python" "legacy" "labels" "metrics" "recipe" "handOver" -}}
      {{- include (print "pilothouse." .) $ctx -}}
    {{- end -}}
  {{- end -}}
  {{- $mistakes := list -}}
  {{- range concat $ctx.errors (ternary list $run.problems (eq (toString .Values.checks.layout) "false")) -}}
    {{- $mistakes = append $mistakes (empty $.Phase | ternary . (print "phase " $.Phase ": " .)) -}}
  {{- end -}}
  {{- if and $mistakes (not $ctx.errors) $ctx.hasBadLayout .Values.workload_launcher -}}
    {{- $mistakes = append $mistakes (print "those are the sizes of " $run.model.name "; if your workload_launcher chooses its own model and sizes, set training.engine=custom") -}}
  {{- end -}}
  {{- include "pilothouse.failOn" $mistakes -}}
  {{- $_ := set .Values "resolved" (pick $ctx "allocation" "run" "pod") -}}
{{- end -}}
{{- end -}}

{{/* Adds to the allocation the values that only `resolve()` acts on. */}}
{{- define "pilothouse.handOver" -}}
{{- $values := .values }}{{ $allocation := .allocation -}}
{{- $_ := set $allocation "checks" dict -}}
{{- $handed := list (list $allocation (pick $values "estimating")) (list $allocation.checks $values.checks) -}}
{{- $handed = append $handed (list $allocation.resilience (pick $values.resilience "watchdog" "maxAttemptsWithoutProgress" "onLossSpike" "maxRollbacks")) -}}
{{- /* Helm 3 keeps the nulls of values.yaml, and Helm 4 deletes them. */ -}}
{{- range $pair := $handed -}}
  {{- range $key, $value := last $pair }}{{ if include "pilothouse.text" $value }}{{ $_ := set (first $pair) $key $value }}{{ end }}{{ end -}}
{{- end -}}
{{- if .run.embedded }}{{ $_ := set $allocation "workingFolder" ($values.workingFolder | default "") }}{{ end -}}
{{- $_ := set $allocation "passMark" (.platform.passMarkGbPerS | default 0) -}}
{{- $_ := set $allocation "ownLauncher" (not (empty $values.workload_launcher)) -}}
{{- $_ := set $allocation "hasRdma" (not .pod.plugin.noRdma) -}}
{{- $paths := list }}{{ range .pod.mounts }}{{ $paths = append $paths .path }}{{ end -}}
{{- $_ := set $allocation "mounts" $paths -}}
{{- range $node, $rack := $values.probe.racks }}{{ $_ := merge $allocation.probe (dict "racks" (dict $node (include "pilothouse.text" $rack))) }}{{ end -}}
{{- end -}}

{{- define "pilothouse.failOn" -}}
{{- if . }}{{ fail (print "\n- " (join "\n- " (uniq .))) }}{{ end -}}
{{- end -}}

{{/* These three take (list CONTEXT FORMAT ARGUMENT...). */}}
{{- define "pilothouse.refuse" -}}
{{- $ctx := first . }}{{ $_ := set $ctx "errors" (append $ctx.errors (include "pilothouse.format" (rest .))) -}}
{{- end -}}

{{- define "pilothouse.notice" -}}
{{- $run := (first .).run }}{{ $_ := set $run "notices" (append $run.notices (include "pilothouse.format" (rest .))) -}}
{{- end -}}

{{/* A notice that matters only to an install, and so is left out of a plan. */}}
{{- define "pilothouse.installNotice" -}}
{{- include "pilothouse.notice" . -}}
{{- $run := (first .).run }}{{ $_ := set $run "installNotices" (append ($run.installNotices | default list) (last $run.notices)) -}}
{{- end -}}

{{/* Takes (list CONTEXT RULE FORMAT ARGUMENT...). `plan` has a rule of the same id for those that it checks too. */}}
{{- define "pilothouse.problem" -}}
{{- $run := (first .).run }}{{ $_ := set $run "problems" (append $run.problems (include "pilothouse.format" (slice . 2))) -}}
{{- $_ := set $run "problemRules" (append ($run.problemRules | default list) (index . 1)) -}}
{{- end -}}

{{/* Puts each argument in place of the next {}. */}}
{{- define "pilothouse.format" -}}
{{- $arguments := rest . -}}
{{- range $i, $part := splitList "{}" (first .) -}}
  {{- $part }}{{ if lt $i (len $arguments) }}{{ include "pilothouse.text" (index $arguments $i) }}{{ end -}}
{{- end -}}
{{- end -}}
