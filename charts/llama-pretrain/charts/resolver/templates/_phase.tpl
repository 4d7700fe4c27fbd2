{{/* The values of one phase: the top level's, what it takes from its parent, and its own entry. */}}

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
  {{- include "pilothouse.drop" (list $data "raw" "paths" "maskDocuments" "indexFolder") -}}
  {{- if not $training.validation.sets }}{{ include "pilothouse.drop" (list $data "textField" "separator") }}{{ end -}}
  {{- include "pilothouse.drop" (list $training "microBatchSize") }}{{ include "pilothouse.drop" (list $training.validation "paths") -}}
{{- end -}}
{{- if ne $task "dpo" }}{{ $_ := unset $training "dpo" }}{{ end -}}
{{- $isOtherTask := ne $task ($ctx.top.training.task | default "pretrain") -}}
{{- if $isOtherTask }}{{ include "pilothouse.drop" (list $training "minLearningRate" "warmupSteps" "decay") }}{{ end -}}
{{- $decay := hasKey $own "decay" | ternary "" (include "pilothouse.text" $training.decay) }}{{ $_ := unset $training "decay" -}}
{{- if eq $inherit "schedule" }}{{ include "pilothouse.drop" (list $training "schedule" "learningRate" "minLearningRate" "warmupSteps") }}{{ end -}}
{{- $_ := set $training "export" dict -}}
{{- with $training.checkpoint.folder }}{{ $_ := set $training.checkpoint "folder" (print (trimSuffix "/" .) "/" $name) }}{{ end -}}
{{- if $parent }}{{ include "pilothouse.fromParent" (list $values $parent.values $inherit) }}{{ end -}}

{{- $workload := $entry.workload | default dict | deepCopy -}}
{{- range $key := list "arguments" "envs" -}}
  {{- with get $workload $key }}{{ $_ := set $workload $key (concat (get $values.workload $key | default list) .) }}{{ end -}}
{{- end -}}
{{- include "pilothouse.overlay" (list $values (dict "training" $own "workload" $workload)) -}}
{{- range $groups }}{{ $_ := set $training . (get $training . | default dict) }}{{ end }}{{ $data = $training.data -}}
{{- if $parent -}}
  {{- if and (eq (eq $task "pretrain") (eq $parent.task "pretrain")) (eq (eq $task "dpo") (eq $parent.task "dpo")) (not (or $data.raw $data.paths $data.chat)) -}}
    {{- $_ := merge $data (pick $parent.values.training.data "raw" "paths" "chat" "textField" "separator" | deepCopy) -}}
  {{- end -}}
{{- end -}}
{{- if not (has ($training.schedule | default (eq $inherit "schedule" | ternary $parent.shape "")) (list "wsd" "" nil)) }}{{ $decay = "" }}{{ end -}}

{{- $shared := list }}{{ range list "engine" "mode" "model" "fsdp" "dryRun" }}{{ if include "pilothouse.text" (get $own .) }}{{ $shared = append $shared (print "training." .) }}{{ end }}{{ end -}}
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
{{- else if and $parent $own.modelConfig (not (hasKey $own "rope")) (values ($training.rope | default dict) | compact) -}}
  {{- include "pilothouse.refuse" (list $ctx "phase {}: the training.rope of the phase {} would replace the RoPE of its own training.modelConfig; give it `rope: null` for the config's, or a training.rope" $name $parent.name) -}}
{{- else if not (or $training.steps $training.tokens $training.epochs $data.chat) -}}
  {{- include "pilothouse.refuse" (list $ctx "phase {}: it has no length; give it training.tokens or training.steps" $name) -}}
{{- end -}}
{{- $phase := dict "name" $name "entry" $entry "parent" $parent "inherit" $inherit "task" $task "values" $values "decay" $decay -}}
{{- $_ := set $phase "borrowsRate" (and $parent $isOtherTask $training.learningRate (not $own.learningRate)) -}}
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
{{- $workload := (first .).workload }}{{ $arguments := $workload.arguments | default list -}}
{{- range (index . 1).workload.arguments -}}
  {{- if and (regexMatch "^[+]*model\\.(rotary_|rope_|yarn_|position_embedding|seq_len_interpolation)" (toString .)) (not (has . $arguments)) -}}
    {{- $_ := set $workload "arguments" (append ($workload.arguments | default list) .) -}}
  {{- end -}}
{{- end -}}
{{- $source := list $theirs.weights $theirs.finetune.source | compact | first | default "" | toString -}}
{{- with $theirs.data.tokenizer | default (eq $source "random" | ternary "" $source) }}{{ $_ := set $ours.data "tokenizer" . }}{{ end -}}
{{- if ne (last .) "weights" }}{{ $_ := merge $ours (pick $theirs "weights") (dict "finetune" (pick $theirs.finetune "source" "import")) }}{{ end -}}
{{- end -}}
