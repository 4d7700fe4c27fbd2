{{/* sizes: the user's layout and batch over the preset's. spec/sizes.py does the same for the run itself. */}}
{{- define "pilothouse.sizes" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- $preset := $run.preset | default (dict "tp" 1 "pp" 1 "cp" 1 "ep" 1 "vp" 0 "etp" 0) -}}
{{- $gbs := 0 -}}
{{- if eq $run.engine "smoke" -}}
  {{- $tiny := not $run.model.config -}}
  {{- $_ := merge $preset (ternary (dict "mbs" 2 "seq" 32) (dict "mbs" 1 "seq" (min 256 ($run.model.maxPositions | default 256))) $tiny) -}}
  {{- $step := mul ($s.microBatchSize | default $preset.mbs | int) $run.gpus -}}
  {{- $gbs = mul (div (add (ternary 15 1 $tiny) $step) $step) $step -}}
{{- else if $run.preset -}}
  {{- $gbs = div (mul $preset.gbs $run.gpus) $preset.gpus | max 1 -}}
{{- end -}}
{{- $sizes := dict "gbs" ($s.globalBatchSize | default $gbs | int) "mbs" ($s.microBatchSize | default $preset.mbs | int) "seq" ($s.sequenceLength | default $preset.seq | int) -}}
{{- range $size := list "tp" "pp" "cp" "vp" "ep" "etp" -}}
  {{- $_ := set $sizes $size (dig (print "parallelism." $size) (get $preset $size) $s | int) -}}
{{- end -}}
{{- if and (eq $sizes.pp 1) (not (hasKey $s "parallelism.vp")) }}{{ $_ := set $sizes "vp" 1 }}{{ end -}}
{{- $_ := set $sizes "vp" (max $sizes.vp 1) -}}
{{- $_ := set $sizes "etp" ($sizes.etp | default $sizes.tp) -}}
{{- /* A layout string stays valid for as long as the number of stages, PP x VP, does. */ -}}
{{- $stages := mul $sizes.pp $sizes.vp -}}
{{- $split := ternary $preset.layout "" (eq $stages (mul $preset.pp (max $preset.vp 1))) | default (dig "model" "layouts" (toString $stages) "" $run) -}}
{{- $_ := set $sizes "stages" (dig "parallelism.layout" $split $s | toString) -}}
{{- $_ := set . "sizes" $sizes -}}
{{- if and $run.preset (eq $run.mode "train") -}}
  {{- $_ := set .allocation "derives" true -}}
  {{- /* On one machine, a length in steps would make a larger batch a longer wait. */ -}}
  {{- $small := and (eq $run.platform.name "local") (not (or $s.tokens (and (get $s "data.chat") (not $s.steps)))) -}}
  {{- $sized := or $run.model.activeParams (ne $run.task "pretrain") -}}
  {{- if and $sized (not $small) (not $s.globalBatchSize) -}}
    {{- $_ := set .allocation "derivesBatch" true }}{{ include "pilothouse.largestDerivedBatch" . -}}
  {{- end -}}
{{- end -}}
{{- $_ := set .allocation "known" (.values.known | default "{}" | fromJson) -}}
{{- with $s.globalBatchSize | empty | ternary (get (.allocation.known.settings | default dict) "globalBatchSize") "" -}}
  {{- /* The bound stays, or the deadlines would change the pods at the first update. */ -}}
  {{- $_ := set $sizes "gbs" (empty $.allocation.derivesBatch | ternary 0 $sizes.gbs | max (int .)) }}{{ $_ := set $sizes "kept" true -}}
{{- end -}}
{{- range $key, $value := $s -}}
  {{- if and $run.model (hasPrefix "model." $key) }}{{ $_ := set $run.model (trimPrefix "model." $key) $value }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* For deadlines, sizes.gbs becomes a bound on what spec/training_defaults.py derives. Helm has no powers, so this climbs to
the OLMo ladder's batch in steps of the root of 2, which is also the most that rounding adds. */}}
{{- define "pilothouse.largestDerivedBatch" -}}
{{- $l := .sizes }}{{ $tokens := eq .run.task "dpo" | ternary (mulf 256 $l.seq) 131072.0 -}}
{{- if eq .run.task "pretrain" -}}
  {{- $size := divf .run.model.activeParams 108e6 }}{{ $times := 0.125 -}}
  {{- range until 20 }}{{ if lt (mulf $times $times $times) (mulf $size $size) }}{{ $times = mulf $times 1.415 }}{{ end }}{{ end -}}
  {{- $tokens = mulf 327680 $times | minf 16777216 -}}
{{- end -}}
{{- $_ := set $l "gbs" (divf (mulf $tokens 1.415) $l.seq | ceil | int | max (div (mul .run.gpus $l.mbs) (mul $l.tp $l.cp))) -}}
{{- end -}}

{{/* The divisibility rules of Megatron Core, for plain Helm. `pilothouse plan` checks these and the rest. */}}
{{- define "pilothouse.layoutChecks" -}}
{{- if not (has .run.engine (list "custom" "probe")) -}}
{{- $run := .run }}{{ $l := $.sizes }}{{ $m := $run.model -}}
{{- $replica := mul $l.tp $l.pp $l.cp -}}
{{- if mod $run.gpus $replica -}}
  {{- include "pilothouse.problem" (list . "replica" "tp={} x pp={} x cp={} = {} does not divide workload.gpus={}; use {} GPUs, or change training.parallelism" $l.tp $l.pp $l.cp $replica $run.gpus (include "pilothouse.nearestMultiples" (list $run.gpus $replica))) -}}
{{- else -}}
  {{- $dp := div $run.gpus $replica -}}
  {{- $interleaved := and (gt $l.vp 1) (gt $l.pp 1) -}}
  {{- $step := mul $l.mbs $dp (ternary $l.pp 1 $interleaved) -}}
  {{- if and (mod $l.gbs $step) (not (or .allocation.derivesBatch $l.kept)) -}}
    {{- include "pilothouse.problem" (list . "batch" "the global batch size {} is not a multiple of micro batch {} x dp={}{} = {}; set training.globalBatchSize to {}" $l.gbs $l.mbs $dp (ternary (print " x pp=" $l.pp " (for interleaving)") "" $interleaved) $step (include "pilothouse.nearestMultiples" (list $l.gbs $step))) -}}
  {{- end -}}
{{- end -}}

{{- if eq $run.task "dpo" -}}
  {{- if mod $l.mbs 2 }}{{ include "pilothouse.refuse" (list . "training.microBatchSize={} counts sequences, and each pair of dpo is two; use {}" $l.mbs (add1 $l.mbs)) }}{{ end -}}
  {{- if gt $l.cp 1 }}{{ include "pilothouse.refuse" (list . "Megatron-Bridge's DPO has no context parallelism, and cp is {}; set training.parallelism.cp=1" $l.cp) }}{{ end -}}
{{- else if and $run.preset (ne $run.task "pretrain") (gt $l.mbs 1) -}}
  {{- include "pilothouse.problem" (list . "packed" "packed examples need a micro batch of 1, not {}; raise training.sequenceLength instead" $l.mbs) -}}
{{- end -}}

{{- $experts := int $m.experts }}{{ $sized := not $m.unsized -}}
{{- $group := mul $l.etp $l.ep $l.pp -}}
{{- if and $sized (not $experts) (gt $l.ep 1) -}}
  {{- include "pilothouse.problem" (list . "dense" "ep={} needs experts, and {} has none; use training.parallelism.ep=1" $l.ep $m.name) -}}
{{- else if and (mod $run.gpus $group) (or $experts (ne $l.etp $l.tp)) -}}
  {{- include "pilothouse.problem" (list . "expert group" "etp={} x ep={} x pp={} = {} does not divide workload.gpus={}; use {} GPUs, or change training.parallelism" $l.etp $l.ep $l.pp $group $run.gpus (include "pilothouse.nearestMultiples" (list $run.gpus $group))) -}}
{{- end -}}
{{- if and $experts (mod $experts $l.ep) -}}
  {{- include "pilothouse.problem" (list . "experts" "ep={} does not divide the {} experts of {}; choose a divisor" $l.ep $experts $m.name) -}}
{{- end -}}

{{- $groups := int $m.kvGroups -}}
{{- if mod (int $m.heads) $l.tp -}}
  {{- include "pilothouse.problem" (list . "heads" "tp={} does not divide the {} attention heads of {}; choose a divisor" $l.tp $m.heads $m.name) -}}
{{- else if and $sized (mod $groups $l.tp) (or (ne $run.engine "bridge") (mod $l.tp $groups)) -}}
  {{- include "pilothouse.problem" (list . "groups" "tp={} does not divide the {} key-value groups of {}; choose a divisor" $l.tp $groups $m.name) -}}
{{- end -}}
{{- if and $m.config $run.preset (mod (int $m.vocab) $l.tp) -}}
  {{- include "pilothouse.problem" (list . "vocabulary" "tp={} does not divide the vocabulary of {}, which has {} tokens; choose a divisor" $l.tp $m.name $m.vocab) -}}
{{- else if and $m.tiedEmbeddings (eq $run.engine "smoke") (gt $l.pp 1) -}}
  {{- include "pilothouse.problem" (list . "tied" "the smoke engine cannot split the tied embeddings of {} over pp={}; use training.parallelism.pp=1" $m.name $l.pp) -}}
{{- end -}}
{{- if and (gt $l.cp 1) (mod $l.seq (mul 2 $l.cp)) -}}
  {{- include "pilothouse.problem" (list . "context" "2 x cp={} does not divide the sequence length {}; set training.sequenceLength to {}" $l.cp $l.seq (include "pilothouse.nearestMultiples" (list $l.seq (mul 2 $l.cp)))) -}}
{{- end -}}

{{- /* Overrides may count the embedding and the loss as layers, or size the end stages, which only `plan` follows. */ -}}
{{- $ends := dict "embedding" (gt (int $m.extraSlots) 0) "loss" (gt (int $m.extraSlots) 1) }}{{ $uneven := false -}}
{{- range $word := $run.arguments -}}
  {{- range $end := list "embedding" "loss" -}}
    {{- if regexMatch (print "\\.account_for_" $end "_in_pipeline_split *=") $word }}{{ $_ := set $ends $end (regexMatch "(?i)=\\W*true" $word) }}{{ end -}}
  {{- end -}}
  {{- if regexMatch "\\.num_layers_in_(first|last)_pipeline_stage *=\\W*[0-9]" $word }}{{ $uneven = true }}{{ end -}}
{{- end -}}
{{- $extra := values $ends | compact | len -}}
{{- $slots := add (int $m.layers) $extra -}}
{{- if and (gt $l.vp 1) (eq $l.pp 1) -}}
  {{- include "pilothouse.problem" (list . "interleaving" "vp={} needs pp above 1; use training.parallelism.vp=1" $l.vp) -}}
{{- else if and (not (or $l.stages $uneven)) (mod $slots (mul $l.pp $l.vp)) -}}
  {{- $advice := "choose sizes that do" -}}
  {{- with $m.layouts }}{{ $advice = print "make pp x vp one of " (keys . | sortAlpha | join ", ") ", or give training.parallelism.layout" }}{{ end -}}
  {{- include "pilothouse.problem" (list . "layers" "pp={} x vp={} does not divide the {} layers{} of {}; {}" $l.pp $l.vp $slots (index (list "" " (one end included)" " (embedding and loss included)") $extra) $m.name $advice) -}}
{{- end -}}
{{- $_ := set . "hasBadLayout" (not (empty $run.problems)) -}}
{{- end -}}
{{- end -}}
