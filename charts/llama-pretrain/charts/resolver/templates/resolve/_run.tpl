{{/*
Resolves the values into `.Values.resolved`, once per render, and fails with every mistake it finds.

Each step takes the same context and adds to it:
  run       what pods and the `pilothouse` command read; `Run` in pilothouse_pod/spec/run.py describes it.
            A matrix knows a finished case by this, so a new field is left out while it has its default
  platform  the whole row of data/platforms.yaml
  pod       what only the pod template needs
  settings  the user's training settings by dotted key, overrides included
  errors    mistakes that no render survives; layout problems are in run.problems
*/}}
{{- define "pilothouse.resolve" -}}
{{- if not .Values.resolved -}}
  {{- $ctx := dict "root" $ "values" .Values "errors" list "pod" dict "settings" dict -}}
  {{- $_ := set $ctx "run" (dict "name" .Release.Name "namespace" .Release.Namespace "version" .Chart.Version "notices" list "problems" list) -}}
  {{- /* Helm deletes a key that is set to null, even a whole section. */ -}}
  {{- range list "training" "workload" "artifacts" "volumes" "network" "tasSettings" "dwsSettings" "capacity" "resilience" "checks" "probe" "notify" "metrics" "site" -}}
    {{- $_ := set $.Values . (get $.Values . | default dict) -}}
  {{- end -}}
  {{- range list "platform" "settings" "preset" -}}
    {{- include (print "pilothouse." .) $ctx -}}
    {{- include "pilothouse.failOn" $ctx.errors -}}
  {{- end -}}
  {{- range list "nodes" "image" "unsupported" "buildable" "training" "outputs" "tuning" "layoutChecks" "network" "plugin" "environment" "mounts" "validation" "resilience" "capacity" "artifactFolder" "checkpoints" "data" "stages" "probe" "placement" "files" "legacy" "marks" "metrics" -}}
    {{- include (print "pilothouse." .) $ctx -}}
  {{- end -}}
  {{- if has $ctx.run.engine (list "bridge" "nemo2") }}{{ include (print "pilothouse." $ctx.run.engine) $ctx }}{{ end -}}
  {{- $_ := set $ctx.run "checkLayout" (ne (toString .Values.checks.layout) "false") -}}
  {{- include "pilothouse.failOn" (concat $ctx.errors (ternary $ctx.run.problems list $ctx.run.checkLayout)) -}}
  {{- include "pilothouse.recipe" $ctx -}}
  {{- $_ := set .Values "resolved" (pick $ctx "run" "pod") -}}
{{- end -}}
{{- end -}}

{{- define "pilothouse.failOn" -}}
{{- if . }}{{ fail (print "\n- " (join "\n- " (uniq .))) }}{{ end -}}
{{- end -}}

{{/* These two take (list CONTEXT FORMAT ARGUMENT...). */}}
{{- define "pilothouse.refuse" -}}
{{- $ctx := first . }}{{ $_ := set $ctx "errors" (append $ctx.errors (include "pilothouse.format" (rest .))) -}}
{{- end -}}

{{- define "pilothouse.notice" -}}
{{- $run := (first .).run }}{{ $_ := set $run "notices" (append $run.notices (include "pilothouse.format" (rest .))) -}}
{{- end -}}

{{/* Takes (list CONTEXT RULE FORMAT ARGUMENT...). `plan` has a rule of the same id for those that it checks too. */}}
{{- define "pilothouse.problem" -}}
{{- $run := (first .).run }}{{ $_ := set $run "problems" (append $run.problems (include "pilothouse.format" (slice . 2))) -}}
{{- $_ := set $run "problemRules" (append ($run.problemRules | default list) (index . 1)) -}}
{{- end -}}

{{/* A refusal that need not stop an estimate. Takes (list CONTEXT FORMAT ARGUMENT...). */}}
{{- define "pilothouse.cannotRun" -}}
{{- if and (first .).values.estimating (first .).run.preset }}{{ include "pilothouse.problem" (concat (list (first .) "engine") (rest .)) -}}
{{- else }}{{ include "pilothouse.refuse" . }}{{ end -}}
{{- end -}}

{{/* Puts each argument in place of the next {}. */}}
{{- define "pilothouse.format" -}}
{{- $arguments := rest . -}}
{{- range $i, $part := splitList "{}" (first .) -}}
  {{- $part }}{{ if lt $i (len $arguments) }}{{ include "pilothouse.text" (index $arguments $i) }}{{ end -}}
{{- end -}}
{{- end -}}
