{{/*
Turns `phases` into `.Values.phaseRoots`: for each a root like Helm's, whose values are those of an ordinary run named
RELEASE-PHASE. Every template that makes a run's objects ranges over them. Such a root also has:
  Programme  the release's name
  Phase      the phase's
  Shape      of its schedule, if it or a parent names one
  HasTrained its folder holds its last checkpoint, so its training takes no pods and no quota
  After      by stage, a JobSet of another phase that must complete first
*/}}
{{- define "pilothouse.programme" -}}
{{- if not .Values.phases -}}
  {{- include "pilothouse.seal" . -}}
{{- else if not .Values.phaseRoots -}}
  {{- $top := omit .Values "phases" "phase" "ofPhases" "known" "prebuiltWorkload" | deepCopy }}{{ $ctx := dict "errors" list "top" $top "name" .Release.Name "phases" list -}}
  {{- range list "training" "workload" "artifacts" }}{{ $_ := set $top . (get $top . | default dict) }}{{ end -}}
  {{- include "pilothouse.programmeFolder" $ctx }}{{ include "pilothouse.programmeChecks" $ctx -}}
  {{- if gt (len .Values.phases) 16 }}{{ include "pilothouse.refuse" (list $ctx "phases has {} entries, and the limit is 16; start a second programme from the first one's checkpoint" (len .Values.phases)) }}{{ end -}}
  {{- range $entry := .Values.phases }}{{ if not $ctx.errors }}{{ include "pilothouse.phase" (list $ctx ($entry | default dict | deepCopy)) }}{{ end }}{{ end -}}
  {{- include "pilothouse.failOn" $ctx.errors -}}
  {{- $roots := list }}{{ $lastData := "" -}}
  {{- range $phase := $ctx.phases -}}
    {{- include "pilothouse.phaseLinks" (list $ctx $phase) }}{{ include "pilothouse.failOn" $ctx.errors -}}
    {{- $release := set (deepCopy $.Release) "Name" (print $ctx.name "-" $phase.name) -}}
    {{- $root := dict "Values" $phase.values "Release" $release "Chart" $.Chart "Files" $.Files "Subcharts" $.Subcharts -}}
    {{- $_ := set $root "Programme" $ctx.name }}{{ $_ := set $root "Phase" $phase.name }}{{ $_ := set $root "Whole" (omit $.Values "phase" "ofPhases") -}}
    {{- $added := get ($.Values.ofPhases | default dict) $phase.name | default dict }}{{ $_ := set $root "HasTrained" $added.hasTrained }}{{ $_ := set $root "Shape" $phase.shape -}}
    {{- include "pilothouse.overlay" (list $phase.values (omit $added "hasTrained")) -}}
    {{- include "pilothouse.resolve" $root -}}
    {{- /* Without what may hold a credential, since anyone could test guesses against a digest. */ -}}
    {{- $entry := set (omit $phase.entry) "workload" (omit ($phase.entry.workload | default dict) "envs" "arguments" "defaultArguments") -}}
    {{- if ($entry.training | default dict).plugin }}{{ $_ := set $entry "training" (set (omit $entry.training) "plugin" $root.Values.resolved.allocation.settings.plugin) }}{{ end -}}
    {{- $_ := set $root.Values.resolved.allocation "phaseEntry" (include "pilothouse.digest" $entry) -}}
    {{- if $phase.borrowsRate -}}
      {{- include "pilothouse.notice" (list $root.Values.resolved "the top level's training.learningRate={} also applies to {}, where it may be far too high; give this phase its own, or null for the default" $phase.values.training.learningRate $phase.task) -}}
    {{- end -}}
    {{- range $ctx.phases }}{{ if and .run (eq .run.checkpoint.folder $root.Values.resolved.run.checkpoint.folder) -}}
      {{- include "pilothouse.refuse" (list $ctx "phase {}: its checkpoint folder {} is also that of {}; set training.checkpoint.folder at the top level" $phase.name .run.checkpoint.folder .name) }}{{ include "pilothouse.failOn" $ctx.errors -}}
    {{- end }}{{ end -}}
    {{- include "pilothouse.seal" $root -}}
    {{- with $phase.parent }}{{ include "pilothouse.sameShape" (list $ctx $root.Values.resolved.run .run) }}{{ include "pilothouse.failOn" $ctx.errors }}{{ end -}}
    {{- $_ := set $phase "run" $root.Values.resolved.run }}{{ $after := dict -}}
    {{- range $phase.run.stages -}}
      {{- if and .trains $phase.parent }}{{ $_ := set $after .name $phase.parent.run.name }}{{ end -}}
      {{- if eq .name "data" }}{{ $_ := set $after .name $lastData }}{{ $lastData = .jobset }}{{ end -}}
    {{- end -}}
    {{- $roots = append $roots (set (omit $root "Whole") "After" $after) -}}
  {{- end -}}
  {{- $_ := set .Values "phaseRoots" $roots -}}
{{- end -}}
{{- end -}}

{{/* The root for what all phases share. Takes (list ROOT RESULT), and leaves it in RESULT.root. */}}
{{- define "pilothouse.sharedRoot" -}}
{{- $root := first . }}{{ include "pilothouse.programme" $root -}}
{{- with $root.Values.phaseRoots }}{{ $root = set (omit (first .) "Phase") "Release" $root.Release }}{{ end -}}
{{- $_ := set (last .) "root" $root -}}
{{- end -}}

{{/* folder: where a single run of these values would have its artifacts. */}}
{{- define "pilothouse.programmeFolder" -}}
{{- $folder := "" -}}
{{- range concat (dig "site" "envs" nil .top | default list) (.top.workload.envs | default list) | compact }}{{ if eq (toString .name) "ARTIFACT_DIR" }}{{ $folder = .value | default "" }}{{ end }}{{ end -}}
{{- with include "pilothouse.text" .top.artifacts.bucket -}}
  {{- $folder = printf "/artifacts/%s/%s" (include "pilothouse.bucket" (list $ "artifacts.bucket" .) | fromJson).prefix $.name | clean -}}
{{- end -}}
{{- $_ := set . "folder" (.top.artifacts.folder | default $folder | trimSuffix "/") -}}
{{- end -}}

{{- define "pilothouse.programmeChecks" -}}
{{- $training := .top.training }}{{ $checkpoint := $training.checkpoint | default dict -}}
{{- if not (has ($training.engine | default "bridge") (list "bridge" "smoke")) -}}
  {{- include "pilothouse.refuse" (list . "the {} engine does not support phases; use the bridge engine" $training.engine) -}}
{{- else if ne ($training.mode | default "train") "train" -}}
  {{- include "pilothouse.refuse" (list . "each of the phases starts from a checkpoint, and training.mode={} saves none; set it to train" $training.mode) -}}
{{- end -}}
{{- $_ := set $training "mode" "train" -}}
{{- range $key, $value := dict "checkpoint.skipSteps" $checkpoint.skipSteps "checkpoint.rollbackId" $checkpoint.rollbackId "checkpoint.step" (and (not $checkpoint.loadFrom) $checkpoint.step) -}}
  {{- if $value }}{{ include "pilothouse.refuse" (list $ "training.{} is about the steps of one phase; move it to that entry of phases" $key) }}{{ end -}}
{{- end -}}
{{- if or $training.dryRun (eq (dig "finetune" "train" true $training | toString) "false") -}}
  {{- include "pilothouse.refuse" (list . "with training.dryRun or training.finetune.train=false, no phase would have a checkpoint to start from; try the phases with `pilothouse rehearse`") -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT RUN PARENT_RUN). The trainer would find this out only at the phase's start. */}}
{{- define "pilothouse.sameShape" -}}
{{- $run := index . 1 }}{{ $parent := last . -}}
{{- range $size := list "family" "layers" "hidden" "ffn" "heads" "kvGroups" "headDim" "vocab" "experts" "expertFfn" "tiedEmbeddings" -}}
  {{- if ne (get $run.model $size | toJson) (get $parent.model $size | toJson) -}}
    {{- include "pilothouse.refuse" (list (first $) "phase {}: its model has {}={}, and that of {} has {}; the weights would not fit, so keep its training.modelConfig and overrides of the shape" $run.phase.name $size (get $run.model $size) $parent.phase.name (get $parent.model $size)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT PHASE), and gives its values the folders, and what it must know of the other phases. Its parent is resolved. */}}
{{- define "pilothouse.phaseLinks" -}}
{{- $ctx := first . }}{{ $phase := last . }}{{ $values := $phase.values }}{{ $training := $values.training -}}
{{- $link := dict "programme" $ctx.name "name" $phase.name "folder" $ctx.folder "decay" $phase.decay -}}
{{- $names := list }}{{ $tokenizers := list }}{{ $later := list }}{{ $end := $phase }}{{ $isFollowed := false -}}
{{- range $other := $ctx.phases -}}
  {{- $names = append $names $other.name }}{{ $from := $other.parent.name | default "" -}}
  {{- $tokenizers = append $tokenizers (include "pilothouse.text" $other.values.training.data.tokenizer) -}}
  {{- if eq $from $phase.name }}{{ $isFollowed = true }}{{ end -}}
  {{- if and (eq $from $end.name) (eq $other.inherit "schedule") -}}
    {{- $end = $other }}{{ $theirs := $other.values.training }}{{ $stretch := dict "name" $other.name -}}
    {{- range $key, $value := pick $theirs "steps" "tokens" "epochs" "decay" "globalBatchSize" "sequenceLength" }}{{ with include "pilothouse.text" $value }}{{ $_ := set $stretch $key . }}{{ end }}{{ end -}}
    {{- if not (or $theirs.steps $theirs.tokens (and $theirs.epochs $training.epochs (deepEqual $theirs.data.chat $training.data.chat) (deepEqual $theirs.sequenceLength $training.sequenceLength))) -}}
      {{- include "pilothouse.refuse" (list $ctx "phase {}: it goes on with the schedule of {}, which must know its length beforehand; give it training.steps or training.tokens, or `inherit: optimizer` for a schedule of its own" $other.name $phase.name) -}}
    {{- end -}}
    {{- if and (eq $phase.shape "wsd") (has $other.shape (list "linear" "cosine")) }}{{ $_ := merge $stretch (dict "decay" "1") }}{{ end -}}
    {{- $later = append $later $stretch -}}
  {{- end -}}
{{- end -}}
{{- $line := last $names }}{{ $isSide := true -}}
{{- range reverse $ctx.phases }}{{ if eq .name $line }}{{ $isSide = and $isSide (ne .name $phase.name) }}{{ $line = .parent.name | default "" }}{{ end }}{{ end -}}
{{- if $isSide }}{{ $_ := set $link "isSide" true }}{{ end -}}
{{- $_ := set $link "names" $names }}{{ $_ := set $link "tokenizers" $tokenizers }}{{ $_ := set $link "later" $later -}}
{{- if and $training.checkpoint.loadFrom (not (kindIs "bool" $training.checkpoint.branch)) }}{{ $_ := set $training.checkpoint "branch" true }}{{ end -}}
{{- with $phase.parent -}}
  {{- $_ := set $link "parent" .name }}{{ $_ := set $link "parentFolder" .run.checkpoint.folder -}}
  {{- if or (eq .task "dpo") .run.phase.followsDpo }}{{ $_ := set $link "followsDpo" true }}{{ end -}}
  {{- $_ := merge $training.checkpoint (dict "loadFrom" .run.checkpoint.folder "inherit" $phase.inherit "branch" true) -}}
  {{- if and (ne $phase.inherit "weights") .run.checkpoint.pretrained }}{{ $_ := set $training.checkpoint "pretrained" .run.checkpoint.pretrained }}{{ end -}}
{{- end -}}
{{- $_ := set $values "phase" $link -}}

{{- $isLast := eq $phase.name (last $names) }}{{ $export := ternary $ctx.top.training.export dict $isLast | default dict | deepCopy -}}
{{- with $ctx.folder -}}
  {{- $_ := set $values.artifacts "folder" (print . "/phases/" $phase.name) -}}
  {{- if not (or $training.finetune.folder $values.workload.nemoHome) }}{{ $_ := set $training.finetune "folder" (print . "/prepared") }}{{ end -}}
  {{- if and $isLast (not $export.folder) }}{{ $_ := set $export "folder" (print . "/export") }}{{ end -}}
  {{- if and (not $isFollowed) (not (kindIs "bool" $export.enabled)) }}{{ $_ := set $export "enabled" true }}{{ end -}}
{{- end -}}
{{- include "pilothouse.overlay" (list $export $training.export) }}{{ $_ := set $training "export" $export -}}
{{- end -}}
