{{/* run.checkpoint: where and how often to save, what to keep, and where to go back to. */}}
{{- define "pilothouse.checkpoints" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- range $key := list "checkpoint.folder" "checkpoint.loadFrom" "checkpoint.pretrained" -}}
  {{- with get $s $key }}{{ $_ := set $s $key (replace "${ARTIFACT_DIR}" $run.artifacts.folder . | replace "${JOB_IDENTIFIER}" $run.name) }}{{ end -}}
  {{- if get $s $key | contains "${" -}}
    {{- include "pilothouse.refuse" (list $ "training.{}={} can hold only ${ARTIFACT_DIR} and ${JOB_IDENTIFIER}; write the rest out" $key (get $s $key)) -}}
  {{- end -}}
{{- end -}}
{{- if and (eq $run.mode "train") (hasKey $s "checkpoint.loadFrom") (not (get $s "checkpoint.loadFrom")) -}}
  {{- include "pilothouse.refuse" (list . "with loading turned off, every restart would begin at step 0; remove that override, and start afresh with another training.checkpoint.folder") -}}
{{- end -}}
{{- $checkpoint := dict "loadFrom" (get $s "checkpoint.loadFrom") "pretrained" (get $s "checkpoint.pretrained") -}}
{{- $_ := set $run "checkpoint" $checkpoint -}}
{{- with .values.owner }}{{ $_ := set $run "owner" (include "pilothouse.text" .) }}{{ end -}}
{{- if .pod.saves -}}
  {{- $folder := get $s "checkpoint.folder" | default (include "pilothouse.inArtifacts" (list . "checkpoints")) -}}
  {{- if not (include "pilothouse.durable" (list . $folder)) -}}
    {{- include "pilothouse.refuse" (list . "{} needs durable checkpoint storage, and {}; set artifacts.bucket (--bucket), or put training.checkpoint.folder on a bucket or PVC mount" (eq $run.mode "train" | ternary "training.mode=train" "saving") (empty $folder | ternary "there is no folder for it" (print $folder " is on no writable bucket or PVC"))) -}}
  {{- end -}}
  {{- $keep := dig "checkpoint.keep" 3 $s | int -}}
  {{- if has $keep (list 0 1) -}}
    {{- include "pilothouse.refuse" (list . "training.checkpoint.keep={} could delete the last good checkpoint while the next is being written; keep at least 2, or -1 for all" $keep) -}}
  {{- end -}}
  {{- $_ := merge $checkpoint (dict "folder" $folder "keep" $keep "reshardable" (dig "checkpoint.reshardable" false $s)) -}}
  {{- with include "pilothouse.url" (list . $folder) }}{{ $_ := set $checkpoint "url" . }}{{ end -}}
  {{- if get $s "checkpoint.takeOver" }}{{ $_ := set $checkpoint "takeOver" true }}{{ end -}}
  {{- include "pilothouse.saving" . -}}
{{- else -}}
  {{- range $key := list "checkpoint.keep" "checkpoint.keepEvery" "checkpoint.async" "checkpoint.takeOver" "checkpoint.reshardable" -}}
    {{- if get $s $key }}{{ include "pilothouse.refuse" (list $ "training.{} is set but nothing is saved; set training.checkpoint.interval or training.mode=train" $key) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- range $key := list "checkpoint.loadFrom" "checkpoint.pretrained" }}{{ include "pilothouse.needsMount" (list $ $key (get $s $key)) }}{{ end -}}
{{- include "pilothouse.goingBack" . -}}
{{- end -}}


{{/* What a save costs, Young's interval for that, and the history to keep. pilothouse_pod/spec/saving.py has the fault rate too. */}}
{{- define "pilothouse.saving" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $checkpoint := $run.checkpoint -}}
{{- $safe := or (eq $run.engine "smoke") (and (eq $run.engine "bridge") (eq $run.precision "bf16") (not $run.tuning.fsdp)) -}}
{{- $async := and (ne $run.engine "custom") (dig "checkpoint.async" (and $safe (eq $run.mode "train")) $s) -}}
{{- if $async }}{{ $_ := set $checkpoint "asyncSave" true }}{{ end -}}
{{- $preemptions := dig "capacity" "preemptionsPerNodeDay" 0 $run -}}
{{- $seconds := empty $preemptions | ternary 1800.0 600.0 -}}
{{- if and (ne $run.engine "custom") (not $run.model.unsized) -}}
  {{- /* bf16 weights, and fp32 copies with Adam's two moments. An adapter has about a thousandth of the parameters. */ -}}
  {{- $bytes := mulf $run.model.totalParams (eq $run.task "lora" | ternary 0.014 14) | ceil -}}
  {{- $writing := divf $bytes $run.nodes 1e9 | addf 10 -}}
  {{- $stall := ternary (divf $bytes $run.gpus 1e10 | addf 5) $writing $async -}}
  {{- $_ := set $checkpoint "cost" (dict "bytes" (int64 $bytes) "stepS" (round .pod.likelyStepS 2) "stallS" (round $stall 1) "backgroundS" (ternary (round $writing 1) 0 $async)) -}}
  {{- /* Newton's square root. */ -}}
  {{- $square := divf (mulf 2 $stall 86400) (addf 0.0038 $preemptions) $run.nodes -}}
  {{- range until 10 }}{{ $seconds = divf (addf $seconds (divf $square $seconds)) 2 }}{{ end -}}
  {{- $seconds = minf 14400 (maxf $seconds (ternary (mulf 2 $writing) 0 $async)) -}}
{{- end -}}
{{- $step := .pod.likelyStepS -}}
{{- /* A rehearsal of a few steps would write gigabytes at each of them. */ -}}
{{- $most := div $run.steps 10 | max (and (eq $run.engine "smoke") (not (empty (dig "model" "config" "" $run))) | ternary (min 50 $run.steps) 1) -}}
{{- $interval := dig "checkpoint.interval" (min (round (divf $seconds $step) 0 | int) $most | max 1) $s | int -}}
{{- $_ := set $checkpoint "interval" $interval -}}
{{- $week := min (div $run.steps $interval) (divf 604800 $step $interval | int) | mulf (dig "cost" "bytes" 0 $checkpoint) -}}
{{- if and $checkpoint.url (gt (int $checkpoint.keep) 0) (gt $week 1e14) -}}
  {{- include "pilothouse.notice" (list . "a week's checkpoints come to {} TB, and a bucket bills deleted ones for 7 days unless soft delete is off; `pilothouse doctor` looks" (divf $week 1e12 | int)) -}}
{{- end -}}
{{- with get $s "checkpoint.keepEvery" }}{{ $_ := set $checkpoint "keepEvery" (int .) }}{{ end -}}
{{- $night := divf 28800 $step | ceil | int -}}
{{- if and (ne $run.engine "custom") (not (hasKey $s "checkpoint.keep")) (gt (int $run.steps) $night) -}}
  {{- $_ := set $checkpoint "historyEvery" $night -}}
{{- end -}}
{{- end -}}

{{/* step, skipSteps, and rollbacks after a loss spike. */}}
{{- define "pilothouse.goingBack" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $checkpoint := $run.checkpoint }}{{ $given := .values.resilience -}}
{{- if eq $run.engine "custom" }}{{ $s = dict }}{{ end -}}
{{- $step := get $s "checkpoint.step" | int }}{{ $from := $checkpoint.loadFrom -}}
{{- if and $checkpoint.folder $from (eq (dir (clean $from)) (clean $checkpoint.folder)) (regexMatch "^(iter_|step=)[0-9]+$" (base $from)) -}}
  {{- /* NeMo counts from 0. */ -}}
  {{- $step = $step | default (add (regexFind "[0-9]+" (base $from) | atoi) (hasPrefix "step=" (base $from) | ternary 1 0)) -}}
  {{- $_ := set $checkpoint "loadFrom" $checkpoint.folder -}}
{{- end -}}
{{- if and $step (not (or $checkpoint.folder $from)) -}}
  {{- include "pilothouse.refuse" (list . "training.checkpoint.step={} has no folder to load from; set training.mode=train or training.checkpoint.loadFrom" $step) -}}
{{- else if and $step (ge (int $step) (int $run.steps)) -}}
  {{- include "pilothouse.refuse" (list . "going back to step {} leaves nothing to train; choose an earlier one, or raise training.steps={}" $step $run.steps) -}}
{{- else if $step -}}
  {{- $_ := merge $checkpoint (dict "step" $step "rollbackId" (get $s "checkpoint.rollbackId" | include "pilothouse.text")) -}}
{{- end -}}

{{- $spans := list }}{{ $count := 0 -}}
{{- $text := kindIs "slice" (get $s "checkpoint.skipSteps") | ternary (get $s "checkpoint.skipSteps") (list (get $s "checkpoint.skipSteps")) -}}
{{- range regexReplaceAll " *[-–] *" (include "pilothouse.words" $text | fromJsonArray | join " ") "-" | splitList " " | compact -}}
  {{- $first := splitList "-" . | first | atoi }}{{ $last := splitList "-" . | last | atoi -}}
  {{- if not (and (regexMatch "^[1-9][0-9]{0,8}(-[1-9][0-9]{0,8})?$" .) (le $first $last)) -}}
    {{- include "pilothouse.refuse" (list $ "training.checkpoint.skipSteps has \"{}\"; write steps from 1 on as FIRST-LAST or alone, such as 1200-1260 1300" .) -}}
  {{- else if ge $last (int $run.steps) -}}
    {{- include "pilothouse.refuse" (list $ "training.checkpoint.skipSteps={} must end before the last step, {}, at which the model is saved" . $run.steps) -}}
  {{- end -}}
  {{- $spans = append $spans (dict "first" $first "last" $last) }}{{ $count = add $count (sub $last $first) 1 -}}
{{- end -}}
{{- if gt (int $count) 100000 -}}
  {{- include "pilothouse.refuse" (list . "training.checkpoint.skipSteps names {} steps, and the limit is 100000; take that data out of training.data.paths instead" $count) -}}
{{- end -}}
{{- if $spans }}{{ $_ := set $checkpoint "skipSteps" $spans }}{{ end -}}

{{- if eq (toString $given.onLossSpike) "rollback" -}}
  {{- if has $run.engine (list "custom" "nemo2") -}}
    {{- include "pilothouse.refuse" (list . "resilience.onLossSpike=rollback must be able to skip batches, which the {} engine cannot; use alert" $run.engine) -}}
  {{- else if not (and $checkpoint.folder $run.resilience.maxRestarts) -}}
    {{- include "pilothouse.refuse" (list . "resilience.onLossSpike=rollback needs checkpoints and restarts; set training.mode=train, and workload.max_workload_restarts above 0") -}}
  {{- end -}}
  {{- $_ := set $run.resilience "maxRollbacks" ($given.maxRollbacks | default 6 | int) -}}
{{- else if $given.maxRollbacks -}}
  {{- include "pilothouse.refuse" (list . "resilience.maxRollbacks is set but a spike is only recorded; set resilience.onLossSpike=rollback") -}}
{{- end -}}
{{- end -}}
