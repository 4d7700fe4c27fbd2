{{/*
What `helm upgrade` may change. It takes the root, and adds to `.Values.resolved`:
  pod.jobSetSpecs          by stage
  allocation.fixed         what cannot change in place, as text or a digest
  allocation.run.revision  a digest of the rest, if that can. pilothouse_pod/node/changes.py acts on a new one
An upgrade that differs in what is fixed fails here, before Helm has stored it. `update` knows it by its code.
*/}}
{{- define "pilothouse.seal" -}}
{{- include "pilothouse.resolve" . -}}
{{- if not .Values.resolved.pod.jobSetSpecs -}}
  {{- $isOver := and .Phase (include "pilothouse.keepCompletedPhase" .) -}}
  {{- $pod := .Values.resolved.pod }}{{ $run := .Values.resolved.run }}{{ $allocation := .Values.resolved.allocation -}}
  {{- $_ := set $pod "jobSetSpecs" dict -}}
  {{- range $run.stages }}{{ $_ := set $pod.jobSetSpecs .name (include "pilothouse.jobSetSpec" (list $ .)) }}{{ end -}}
  {{- if not (or $run.embedded $isOver) -}}
    {{- $installed := include "pilothouse.installed" . | fromJson -}}
    {{- $settled := omit $allocation "known" -}}
    {{- if $run.phase }}{{ include "pilothouse.withoutLaterPhases" (list . $settled) }}{{ end -}}
    {{- $revision := include "pilothouse.digest" $settled -}}
    {{- $fixed := include "pilothouse.fixed" . | fromJson -}}
    {{- if $pod.changeable }}{{ $_ := set $run "revision" $revision -}}
    {{- else }}{{ $_ := set $fixed "the settings of a run that saves no checkpoints" $revision }}{{ end -}}
    {{- $_ := set $allocation "fixed" $fixed -}}
    {{- range dig "evaluator" "notices" list $pod }}{{ include "pilothouse.installNotice" (list $.Values.resolved "{}" .) }}{{ end -}}
    {{- if $installed }}{{ include "pilothouse.checkUpgrade" (list . $installed) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list ROOT ALLOCATION). Leaves out what other phases decide and its training does not depend on, lest it restart. */}}
{{- define "pilothouse.withoutLaterPhases" -}}
{{- $root := first . }}{{ $allocation := last . }}{{ $run := omit $allocation.run "export" }}{{ $settings := dict }}{{ $stages := list -}}
{{- range $run.stages }}{{ if ne .name "export" }}{{ $stages = append $stages . }}{{ end }}{{ end -}}
{{- range $key, $value := $allocation.settings }}{{ if not (hasPrefix "export." $key) }}{{ $_ := set $settings $key $value }}{{ end }}{{ end -}}
{{- $phase := omit $run.phase "names" "tokenizers" "isSide" }}{{ $shape := $root.Shape | default "wsd" }}{{ $isLevel := eq $shape "constant" -}}
{{- range $phase.later }}{{ if and .decay (eq $shape "wsd") (not $settings.decay) }}{{ $isLevel = true }}{{ end }}{{ end -}}
{{- if $isLevel }}{{ $_ := set $phase "later" "its rate stays level" }}{{ end -}}
{{- $_ := set $run "phase" $phase }}{{ $_ := set $run "stages" $stages }}{{ $_ := set $allocation "run" $run }}{{ $_ := set $allocation "settings" $settings -}}
{{- end -}}

{{/* A phase that has trained to its end stays as it was installed. Gives text if this is one. */}}
{{- define "pilothouse.keepCompletedPhase" -}}
{{- $installed := include "pilothouse.installed" . | fromJson }}{{ $resolved := .Values.resolved -}}
{{- $live := include "pilothouse.liveJobSet" (list . .Release.Name) | fromJson -}}
{{- $hasBegun := and $installed $live (not (dig "metadata" "annotations" "kueue.x-k8s.io/admission-gated-by" "" $live)) -}}
{{- if and $hasBegun (ne (dig "run" "phase" "parent" "" $installed) ($resolved.run.phase.parent | default "")) -}}
  {{- fail (printf "\n- the phase %s has begun, and would start from another phase. Nothing was changed; give it its old place or `from`, and add a new phase under another name" .Phase) -}}
{{- end -}}
{{- if and $installed (dig "status" "terminalState" "" $live | eq "Completed") -}}
  {{- if ne $installed.phaseEntry $resolved.allocation.phaseEntry -}}
    {{- fail (printf "\n- the phase %s has ended, and its entry in phases would change. Nothing was changed; put it back, and add a phase that goes on from it" .Phase) -}}
  {{- end -}}
  {{- $phase := unset $installed.run.phase "namesNow" }}{{ $names := $resolved.run.phase.names -}}
  {{- if ne (toJson $phase.names) (toJson $names) }}{{ $_ := set $phase "namesNow" $names }}{{ end -}}
  {{- $jobSets := list }}{{ range $installed.run.stages }}{{ $jobSets = append $jobSets .jobset }}{{ end -}}
  {{- $_ := set $resolved "allocation" $installed }}{{ $_ := set $resolved "run" $installed.run }}{{ $_ := set $resolved.pod "jobSets" $jobSets -}}
  yes
{{- end -}}
{{- end -}}

{{/* Helm deletes whatever an upgrade no longer renders, so a run or a phase that has begun must stay. */}}
{{- define "pilothouse.keepBegunRuns" -}}
{{- $release := .Release }}{{ $names := list }}{{ range .Values.phaseRoots }}{{ $names = append $names .Phase }}{{ end -}}
{{- $before := (and $release.IsUpgrade (lookup "v1" "ConfigMap" $release.Namespace (print $release.Name "-programme")) | default dict).data | default dict -}}
{{- if or (and $names (include "pilothouse.installed" . | fromJson)) (and $before (not $names)) -}}
  {{- fail (printf "\n- a single run cannot become a programme, nor a programme a single run. Nothing was changed; deploy it under another name than %s, and go on from this one with training.checkpoint.loadFrom" $release.Name) -}}
{{- end -}}
{{- range $before.phases | default "" | splitList "," | compact -}}
  {{- $live := include "pilothouse.liveJobSet" (list $ (print $release.Name "-" .)) | fromJson -}}
  {{- if and $live (not (has . $names)) (not (dig "metadata" "annotations" "kueue.x-k8s.io/admission-gated-by" "" $live)) -}}
    {{- fail (printf "\n- the phase %s has begun, and is no longer in phases. Nothing was changed; put it back" .) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* The allocation in the cluster, as JSON. Empty unless this is an upgrade. An earlier release's run has no `fixed`. */}}
{{- define "pilothouse.installed" -}}
{{- $found := and .Release.IsUpgrade (lookup "v1" "ConfigMap" .Release.Namespace (print .Release.Name "-run")) -}}
{{- if $found }}{{ get $found.data "allocation.json" | default `{"run": {}}` }}{{ else }}{}{{ end -}}
{{- end -}}

{{/* Takes (list ROOT NAME). Empty unless this is an upgrade. */}}
{{- define "pilothouse.liveJobSet" -}}
{{- $release := (first .).Release -}}
{{- and $release.IsUpgrade (lookup "jobset.x-k8s.io/v1alpha2" "JobSet" $release.Namespace (last .)) | default dict | toJson -}}
{{- end -}}

{{- define "pilothouse.digest" }}{{ toJson . | sha256sum | trunc 12 }}{{ end -}}

{{- define "pilothouse.fixed" -}}
{{- $run := .Values.resolved.run }}{{ $pod := .Values.resolved.pod -}}
{{- $code := list .Chart.Version -}}
{{- range $paths := include "pilothouse.runtimeFiles" . | fromJson }}{{ range $paths }}{{ $code = append $code ($.Subcharts.runtime.Files.Get . | sha256sum) }}{{ end }}{{ end -}}
{{- $fixed := dict "Pilothouse's own code" (include "pilothouse.digest" $code) "the pods" (include "pilothouse.digest" (omit $pod.jobSetSpecs (empty .Phase | ternary "" "export"))) -}}
{{- /* After a refused change the pods go back to the earlier allocation, and could not do so with these files. */ -}}
{{- if not $pod.secretFiles.launcher }}{{ $_ := set $fixed "workload_launcher" (include "pilothouse.digest" $pod.launcher) }}{{ end -}}
{{- if and $pod.configFiles (not $pod.secretFiles.config) }}{{ $_ := set $fixed "the config files" (include "pilothouse.digest" $pod.configFiles) }}{{ end -}}
{{- $given := dict "workload.gpus" $run.gpus "workload.image" $run.image "queue" $run.queue "priority" .Values.priority "dwsSettings.maxRunDurationSeconds" .Values.dwsSettings.maxRunDurationSeconds -}}
{{- $_ := merge $given (dict "training.engine" $run.engine "training.task" $run.task "training.mode" $run.mode "training.checkpoint.folder" $run.checkpoint.folder) -}}
{{- $_ := merge $given (dict "training.model" (dig "model" "name" "" $run) "training.modelConfig" (dig "model" "config" "" $run)) -}}
{{- $table := .Subcharts.resolver.Files.Get "data/fixed-settings.yaml" | fromYaml -}}
{{- $keys := concat $table.always (get $table $run.engine | default list) -}}
{{- /* What the data stage has made depends on these. */ -}}
{{- if or (get $pod.settings "data.raw") (get $pod.settings "validation.sets") (ne $run.task "pretrain") }}{{ $keys = concat $keys $table.prepared }}{{ end -}}
{{- $_ := set $given "training.finetune.folder" (dig "finetune" "folder" "" $run) -}}
{{- if ne $run.task "pretrain" -}}
  {{- $keys = append $keys "seed" }}{{ $_ := merge $given (dict "training.sequenceLength" $pod.sizes.seq "training.parallelism.cp" $pod.sizes.cp) -}}
{{- end -}}
{{- range $keys }}{{ if not (hasKey $given (print "training." .)) }}{{ $_ := set $given (print "training." .) (get $pod.settings .) }}{{ end }}{{ end -}}
{{- range $key, $value := $given }}{{ with include "pilothouse.text" $value -}}
  {{- $_ := set $fixed $key (gt (len .) 100 | ternary (include "pilothouse.digest" .) .) -}}
{{- end }}{{ end -}}
{{- toJson $fixed -}}
{{- end -}}

{{/* Takes (list ROOT INSTALLED_ALLOCATION). */}}
{{- define "pilothouse.checkUpgrade" -}}
{{- $root := first . }}{{ $installed := last . }}{{ $run := $root.Values.resolved.run -}}
{{- $old := $installed.fixed }}{{ $new := $root.Values.resolved.allocation.fixed }}{{ $why := "" -}}
{{- if not $old -}}
  {{- $why = "it was installed by an earlier release of Pilothouse" -}}
{{- else -}}
  {{- $changed := list -}}
  {{- range keys $old $new | uniq | sortAlpha }}{{ if ne (get $old .) (get $new .) }}{{ $changed = append $changed . }}{{ end }}{{ end -}}
  {{- /* These are in no digest, from which anyone could test guesses. Tokens take effect at the next restart. */ -}}
  {{- $secrets := $root.Values.resolved.pod.secrets -}}
  {{- $live := (and $secrets (lookup "v1" "Secret" $run.namespace (print $run.name "-tokens")) | default dict).data | default dict -}}
  {{- range $name, $text := omit $secrets "HF_TOKEN" "WANDB_API_KEY" "values.values.json" -}}
    {{- if ne (get $live $name) (b64enc $text) }}{{ $changed = append $changed "a variable, argument or file with a credential" | uniq }}{{ end -}}
  {{- end -}}
  {{- if has "the pods" $changed -}}
    {{- $changed = without $changed "the pods" | default (list "the pods' specification (variables, mounts, placement, stages, limits or the time to save)") -}}
  {{- end -}}
  {{- if $changed -}}
    {{- $why = print (join " and " $changed) " would change" -}}
  {{- else if ne ($installed.run.revision | default "") ($run.revision | default "") -}}
    {{- range $run.stages -}}
      {{- $state := include "pilothouse.liveJobSet" (list $root .jobset) | fromJson | dig "status" "terminalState" "" -}}
      {{- if or (eq $state "Failed") (and $state (eq .jobset $run.name)) }}{{ $why = printf "its %s stage has ended" .name }}{{ end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- with $why -}}
  {{- fail (printf "\n- %s cannot be upgraded in place, as %s. Nothing was changed; `pilothouse update %s` checks the change, saves the run and installs it anew [needs-replace]" $run.name . ($root.Programme | default $run.name)) -}}
{{- end -}}
{{- end -}}
