{{/* run.tuning: the performance options, the user's over the preset's. */}}
{{- define "pilothouse.tuning" -}}
{{- $run := .run }}{{ $s := .settings -}}
{{- if $s.sharp -}}
  {{- include "pilothouse.refuse" (list . "SHARP does not exist on GKE: it needs InfiniBand switches, and these machines use RoCE; remove training.sharp") -}}
{{- end -}}
{{- with $preset := $run.preset -}}
  {{- $t := dict "cutedsl" (and $preset.cutedsl (not $.pod.safeStart)) "deterministic" ($s.deterministic | default false) -}}
  {{- $_ := set $t "fsdp" (dig "fsdp" $preset.fsdp $s) -}}
  {{- $_ := set $t "userBuffers" (dig "userBuffers" $preset.user_buffers $s) -}}
  {{- $_ := set $t "offloadLayers" (dig "offloadLayers" $preset.offload_layers $s | int) -}}
  {{- $_ := set $t "dispatcher" (dig "moe.dispatcher" $preset.dispatcher $s | replace "alltoall" "") -}}
  {{- $_ := set $t "a2aOverlap" (dig "moe.overlap" $preset.a2a_overlap $s) -}}
  {{- if eq ($s.numerics | default ($.pod.safeStart | ternary "safe" "preset")) "safe" }}{{ $_ := set $t "safeNumerics" true }}{{ end -}}
  {{- $_ := set $run "tuning" $t -}}
  {{- if and (or $t.dispatcher $t.a2aOverlap) (not $run.model.experts) -}}
    {{- include "pilothouse.refuse" (list $ "training.moe is set, but {} has no experts; unset it" $run.model.name) -}}
  {{- end -}}

  {{- /* The two kinds of recomputation exclude each other, so asking for one drops the preset's other. */ -}}
  {{- $layers := dig "recompute.layers" 0 $s | int -}}
  {{- $modules := get $s "recompute.modules" | include "pilothouse.words" | fromJsonArray -}}
  {{- $_ := set $t "recomputeLayers" (ternary $layers $preset.recompute_layers (or (hasKey $s "recompute.layers") (not (empty $modules)))) -}}
  {{- $_ := set $t "recomputeModules" (ternary $modules $preset.recompute_modules (or (hasKey $s "recompute.modules") (gt $layers 0))) -}}
  {{- if and $layers $modules -}}
    {{- include "pilothouse.refuse" (list $ "training.recompute takes layers ({}) or modules ({}), not both; unset one" $layers (join "," $modules)) -}}
  {{- end -}}
  {{- include "pilothouse.choices" (list $ "training.recompute.modules" $modules "core_attn, moe_act, layernorm, mla_up_proj, mlp, moe, shared_experts") -}}

  {{- include "pilothouse.graphs" $ -}}
{{- end -}}
{{- end -}}

{{- define "pilothouse.graphs" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $t := $run.tuning -}}
{{- $tuned := $run.preset.graphs | replace "none" "" -}}
{{- $graphs := dig "cudaGraphs" $tuned $s | toString | lower -}}
{{- if eq $graphs "true" }}{{ $graphs = $tuned | default (eq $run.engine "nemo2" | ternary "local" "transformer_engine") }}{{ end -}}
{{- if has $graphs (list "false" "none") }}{{ $graphs = "" }}{{ end -}}
{{- include "pilothouse.choices" (list . "training.cudaGraphs" (compact (list $graphs)) "true, false, transformer_engine, local, full_iteration") -}}

{{- $scope := list -}}
{{- if hasKey $s "cudaGraphScope" -}}
  {{- $scope = include "pilothouse.words" $s.cudaGraphScope | fromJsonArray -}}
  {{- include "pilothouse.choices" (list . "training.cudaGraphScope" $scope "attn, mlp, moe, moe_router, moe_preprocess, full_iteration") -}}
  {{- if and $scope (not $graphs) }}{{ include "pilothouse.refuse" (list . "training.cudaGraphScope is set but CUDA graphs are off; set training.cudaGraphs=true") }}{{ end -}}
{{- else if eq $graphs $tuned -}}
  {{- $scope = $run.preset.graph_scope -}}
{{- else if eq $graphs "transformer_engine" -}}
  {{- $scope = empty $run.model.experts | ternary (list "attn" "mlp") (list "attn" "moe_router" "moe_preprocess") -}}
{{- else if and (eq $graphs "local") (eq $run.engine "bridge") -}}
  {{- $scope = list "full_iteration" -}}
{{- end -}}

{{- if and $graphs $t.fsdp (or $s.fsdp $s.cudaGraphs) -}}
  {{- $graphs = "" -}}
  {{- include "pilothouse.notice" (list . "FSDP does not work with CUDA graphs, so CUDA graphs are turned off") -}}
{{- else if and $graphs (eq $run.mode "train") (or (eq $graphs "full_iteration") (has "full_iteration" $scope)) -}}
  {{- $graphs = "" -}}
  {{- $why := "a CUDA graph of the whole iteration cannot hold train mode's NaN checks" -}}
  {{- if $s.cudaGraphs }}{{ include "pilothouse.refuse" (list . "{}; use training.cudaGraphs=transformer_engine or false" $why) -}}
  {{- else }}{{ include "pilothouse.notice" (list . "{}, so the preset's CUDA graphs are turned off" $why) }}{{ end -}}
{{- end -}}
{{- $_ := set $t "graphs" $graphs -}}
{{- $_ := set $t "graphScope" (empty $graphs | ternary list $scope) -}}
{{- end -}}

{{/* Takes (list CONTEXT KEY WORDS CHOICES). */}}
{{- define "pilothouse.choices" -}}
{{- range $word := index . 2 -}}
  {{- if not (index $ 3 | splitList ", " | has $word) -}}
    {{- include "pilothouse.refuse" (list (first $) "{} has \"{}\"; the choices are {}" (index $ 1) $word (index $ 3)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
