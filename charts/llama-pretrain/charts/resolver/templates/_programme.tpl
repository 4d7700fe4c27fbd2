{{/*
Turns `phases` into `.Values.phaseRoots`: for each a root like Helm's, whose values are those of an ordinary run named
RELEASE-PHASE. Every template that makes a run's objects ranges over them. Such a root also has:
  Programme  the release's name
  Phase      the phase's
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
    {{- $added := get ($.Values.ofPhases | default dict) $phase.name | default dict }}{{ $_ := set $root "HasTrained" $added.hasTrained -}}
    {{- include "pilothouse.overlay" (list $phase.values (omit $added "hasTrained")) -}}
    {{- include "pilothouse.resolve" $root -}}
    {{- $_ := set $root.Values.resolved.allocation "phaseEntry" (include "pilothouse.digest" $phase.entry) -}}
    {{- include "pilothouse.seal" $root -}}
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

{{/* Takes (list BASE OVER), and lays OVER on BASE. Lists are replaced whole, and a null unsets. */}}
{{- define "pilothouse.overlay" -}}
{{- $base := first . -}}
{{- range $key, $value := last . -}}
  {{- if and (kindIs "map" $value) (kindIs "map" (get $base $key)) }}{{ include "pilothouse.overlay" (list (get $base $key) $value) -}}
  {{- else if kindIs "invalid" $value }}{{ $_ := unset $base $key -}}
  {{- else }}{{ $_ := set $base $key (deepCopy $value) }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list MAP KEY...). */}}
{{- define "pilothouse.drop" }}{{ range rest . }}{{ $_ := unset (first $) . }}{{ end }}{{ end -}}

{{/* Takes (list CONTEXT ENTRY), and adds the phase, with its values but for the links to other phases. */}}
{{- define "pilothouse.phase" -}}
{{- $ctx := first . }}{{ $entry := last . }}{{ $own := $entry.training | default dict }}{{ $name := include "pilothouse.text" $entry.name -}}
{{- $names := list }}{{ $parent := last $ctx.phases | default dict -}}
{{- range $ctx.phases }}{{ $names = append $names .name }}{{ if eq .name (toString $entry.from) }}{{ $parent = . }}{{ end }}{{ end -}}
{{- $groups := list "data" "checkpoint" "finetune" "export" "validation" -}}
{{- $values := deepCopy $ctx.top }}{{ $training := $values.training -}}
{{- range $groups }}{{ $_ := set $training . (get $training . | default dict) }}{{ end -}}
{{- $ownData := $own.data | default dict }}{{ $data := $training.data -}}
{{- $task := $own.task | default $training.task | default "pretrain" }}{{ $inherit := "" -}}
{{- if $parent }}{{ $inherit = $entry.inherit | default (eq $task $parent.task | ternary "schedule" "weights") }}{{ end -}}

{{- /* What the top level says, and this phase cannot use. */ -}}
{{- if or $own.steps $own.tokens $own.epochs }}{{ include "pilothouse.drop" (list $training "steps" "tokens" "epochs") }}{{ end -}}
{{- if or $ownData.raw $ownData.paths $ownData.chat }}{{ include "pilothouse.drop" (list $data "raw" "paths" "chat") }}{{ end -}}
{{- if eq $task "pretrain" -}}
  {{- include "pilothouse.drop" (list $data "chat") }}{{ include "pilothouse.drop" (list $training "epochs") -}}
{{- else -}}
  {{- include "pilothouse.drop" (list $data "raw" "paths" "textField" "separator" "maskDocuments" "indexFolder") -}}
  {{- include "pilothouse.drop" (list $training "microBatchSize") }}{{ include "pilothouse.drop" (list $training.validation "paths") -}}
{{- end -}}
{{- if ne $task "dpo" }}{{ $_ := unset $training "dpo" }}{{ end -}}
{{- $decay := include "pilothouse.text" $training.decay }}{{ $_ := unset $training "decay" -}}
{{- if eq $inherit "schedule" }}{{ include "pilothouse.drop" (list $training "schedule" "learningRate" "minLearningRate" "warmupSteps") }}{{ end -}}
{{- $_ := set $training "export" dict -}}
{{- with $training.checkpoint.folder }}{{ $_ := set $training.checkpoint "folder" (print (trimSuffix "/" .) "/" $name) }}{{ end -}}
{{- if $parent }}{{ include "pilothouse.fromParent" (list $values $parent.values $inherit) }}{{ end -}}

{{- include "pilothouse.overlay" (list $values (dict "training" $own "workload" ($entry.workload | default dict))) -}}
{{- range $groups }}{{ $_ := set $training . (get $training . | default dict) }}{{ end }}{{ $data = $training.data -}}
{{- if $parent -}}
  {{- if and (eq (eq $task "pretrain") (eq $parent.task "pretrain")) (eq (eq $task "dpo") (eq $parent.task "dpo")) (not (or $data.raw $data.paths $data.chat)) -}}
    {{- $_ := merge $data (pick $parent.values.training.data "raw" "paths" "chat" "textField" "separator" | deepCopy) -}}
  {{- end -}}
  {{- /* The model that it inherits has these, unless it changes them itself. */ -}}
  {{- $keys := list -}}
  {{- range dig "workload" "arguments" nil $entry | default list }}{{ $keys = append $keys (splitn "=" 2 (toString .))._0 }}{{ end -}}
  {{- $arguments := $values.workload.arguments | default list -}}
  {{- range $parent.values.workload.arguments -}}
    {{- $key := (splitn "=" 2 (toString .))._0 -}}
    {{- if and (regexMatch "^[+]*model\\.(rotary_|rope_|yarn_|position_embedding|seq_len_interpolation)" $key) (not (has $key $keys)) }}{{ $arguments = append (without $arguments .) . }}{{ end -}}
  {{- end -}}
  {{- $_ := set $values.workload "arguments" $arguments -}}
{{- end -}}
{{- if not (has ($training.schedule | default (eq $inherit "schedule" | ternary $parent.shape "")) (list "wsd" "" nil)) }}{{ $decay = "" }}{{ end -}}

{{- $shared := list }}{{ range list "engine" "mode" "model" "dryRun" }}{{ if get $own . }}{{ $shared = append $shared (print "training." .) }}{{ end }}{{ end -}}
{{- range list "hfToken" "wandbKey" }}{{ if dig "workload" . "" $entry }}{{ $shared = append $shared (print "workload." .) }}{{ end }}{{ end -}}
{{- $starts := concat (pick $own "weights" | values) (pick ($own.checkpoint | default dict) "loadFrom" "pretrained" "inherit" "branch" | values) (list (dig "finetune" "source" "" $own)) | compact -}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,28}[a-z0-9])?$" $name) -}}
  {{- include "pilothouse.refuse" (list $ctx "phases[{}] has the name \"{}\"; give it up to 30 lower-case letters, digits and -, starting with a letter" (len $names) $name) -}}
{{- else if or (has $name $names) (regexMatch "-(data|import|export)$" $name) -}}
  {{- include "pilothouse.refuse" (list $ctx "phases[{}] has the name {}, which another phase has, or which ends like the name of a stage; choose another" (len $names) $name) -}}
{{- else if and $entry.from (not (has $entry.from $names)) -}}
  {{- include "pilothouse.refuse" (list $ctx "phase {}: from={} names no earlier phase; {}" $name $entry.from (empty $names | ternary "the first starts from training.weights or training.checkpoint.loadFrom" (print "use one of " (join ", " $names)))) -}}
{{- else if and $entry.inherit (not $parent) -}}
  {{- include "pilothouse.refuse" (list $ctx "phase {}: inherit={} has no phase before it; for training.checkpoint.loadFrom, set training.checkpoint.inherit" $name $entry.inherit) -}}
{{- else if $shared -}}
  {{- include "pilothouse.refuse" (list $ctx "phase {}: {} is the same for all phases; move it to the top level" $name (join " and " $shared)) -}}
{{- else if and $parent $starts -}}
  {{- include "pilothouse.refuse" (list $ctx "phase {}: it starts from the phase {}, and also names weights or a checkpoint; use its `from` and `inherit`" $name $parent.name) -}}
{{- else if and $parent (ne $inherit "weights") (or (ne $task $parent.task) (ne (dig "dpo" "lora" false $training | toString) (dig "dpo" "lora" false $parent.values.training | toString))) -}}
  {{- include "pilothouse.refuse" (list $ctx "phase {}: inherit={} needs the task of the phase {}, which is {}; use inherit: weights" $name $inherit $parent.name $parent.task) -}}
{{- else if and (eq $inherit "weights") (or (eq $parent.task "lora") (dig "dpo" "lora" false $parent.values.training)) -}}
  {{- include "pilothouse.refuse" (list $ctx "phase {}: the phase {} saves only an adapter, which no other model can start from; train all its weights, or start a second programme from its merged export" $name $parent.name) -}}
{{- else if not (or $training.steps $training.tokens $training.epochs $data.chat) -}}
  {{- include "pilothouse.refuse" (list $ctx "phase {}: it has no length; give it training.tokens or training.steps" $name) -}}
{{- end -}}
{{- $phase := dict "name" $name "entry" $entry "parent" $parent "inherit" $inherit "task" $task "values" $values "decay" $decay -}}
{{- $_ := set $phase "shape" ($training.schedule | default (eq $inherit "schedule" | ternary $parent.shape "") | default "") -}}
{{- $_ := set $ctx "phases" (append $ctx.phases $phase) -}}
{{- end -}}

{{/* Takes (list VALUES PARENT_VALUES INHERIT). Whatever describes the weights is the parent's, and not the top level's. */}}
{{- define "pilothouse.fromParent" -}}
{{- $ours := (first .).training }}{{ $theirs := (index . 1).training -}}
{{- include "pilothouse.drop" (list $ours "weights" "modelConfig" "rope") -}}
{{- include "pilothouse.drop" (list $ours.checkpoint "loadFrom" "pretrained" "inherit" "branch" "step") -}}
{{- include "pilothouse.drop" (list $ours.finetune "source" "import") -}}
{{- $_ := merge $ours (pick $theirs "modelConfig" "rope" | deepCopy) -}}
{{- $source := list $theirs.weights $theirs.finetune.source | compact | first | default "" | toString -}}
{{- with $theirs.data.tokenizer | default (eq $source "random" | ternary "" $source) }}{{ $_ := set $ours.data "tokenizer" . }}{{ end -}}
{{- if ne (last .) "weights" }}{{ $_ := merge $ours (pick $theirs "weights") (dict "finetune" (pick $theirs.finetune "source" "import")) }}{{ end -}}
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
    {{- $later = append $later $stretch -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $link "names" $names }}{{ $_ := set $link "tokenizers" $tokenizers }}{{ $_ := set $link "later" $later -}}
{{- with $phase.parent -}}
  {{- $_ := set $link "parent" .name }}{{ $_ := set $link "parentFolder" .run.checkpoint.folder -}}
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
