{{/* run.model from training.modelConfig. The number of GPUs, the layout checks and the deadlines follow from its sizes. */}}
{{- define "pilothouse.ownModel" -}}
{{- $text := include "pilothouse.text" .settings.modelConfig | trimPrefix "\ufeff" | replace "\r\n" "\n" | trim -}}
{{- $config := dict -}}
{{- /* Python writes these in JSON, and Go does not read them. */ -}}
{{- $strict := regexReplaceAll `([:,\[]\s*)(-?Infinity|NaN)(\s*[,\]}])` $text "${1}null${3}" -}}
{{- if gt (len $text) 100000 -}}
  {{- include "pilothouse.refuse" (list . "training.modelConfig has {} bytes, and the limit is 100,000; give the model's config.json" (len $text)) -}}
{{- else if contains "\x00" $text -}}
  {{- include "pilothouse.refuse" (list . "training.modelConfig is binary or UTF-16; save config.json as UTF-8 text") -}}
{{- else if and (contains "{" $text) (not (hasPrefix "{" $text)) -}}
  {{- include "pilothouse.refuse" (list . "training.modelConfig is not a JSON object: it starts with {}; remove what stands around the braces" ((splitn "\n" 2 $text)._0 | abbrev 40)) -}}
{{- else if not (hasPrefix "{" $text) -}}
  {{- include "pilothouse.refuse" (list . "training.modelConfig={} is not the text of a config.json; use --set-file training.modelConfig=config.json, or the command's --model" (abbrev 60 $text)) -}}
{{- else if ($config = fromJson $strict).Error -}}
  {{- include "pilothouse.refuse" (list . "training.modelConfig is not valid JSON: {}" $config.Error) -}}
{{- else if not (and (regexMatch "^[-\\w]{1,40}$" (toString $config.model_type)) (kindIs "string" $config.model_type)) -}}
  {{- include "pilothouse.refuse" (list . "training.modelConfig has no model_type; give the config.json of a Hugging Face model, and not of its tokenizer or adapter") -}}
{{- else if not (regexMatch "^\\[\"\\w+ForCausalLM\"" (toJson $config.architectures)) -}}
  {{- include "pilothouse.refuse" (list . "training.modelConfig has architectures={}, and only text decoders can be trained; it must name a class such as [\"LlamaForCausalLM\"]{}" (toJson $config.architectures | abbrev 80) (empty $config.text_config | ternary "" ". The command's --model takes the text model out of Qwen3.5, Gemma 3 and Gemma 4")) -}}
{{- else -}}
  {{- $row := get (.root.Subcharts.resolver.Files.Get "data/families.yaml" | fromYaml) $config.model_type | default dict -}}
  {{- range $key, $value := $row.defaults }}{{ if not (hasKey $config $key) }}{{ $_ := set $config $key $value }}{{ end }}{{ end -}}
  {{- $kind := $config.model_type -}}
  {{- range $key, $value := $row.sizedWith -}}
    {{- if ne (get $config $key | default $value | toJson) (toJson $value) }}{{ $row = dict }}{{ $kind = printf "%s with %s" $config.model_type $key }}{{ end -}}
  {{- end -}}
  {{- $_ := set .run "model" (dict "config" $text "family" ($row.family | default $config.model_type)) -}}
  {{- $_ := set .allocation "family" $row -}}
  {{- include "pilothouse.ownShape" (list . $config $row) -}}
  {{- if .errors -}}
  {{- else if $row -}}
    {{- include "pilothouse.ownParameters" (list . $config.model_type $row) -}}
  {{- else -}}
    {{- $_ := merge .run.model (dict "name" (print $config.model_type "-own") "unsized" true "totalParams" 0 "activeParams" 0) -}}
    {{- include "pilothouse.notice" (list . "we cannot size a model of type {}, so there is no estimate of its memory or FLOPs" $kind) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT CONFIG FAMILY). */}}
{{- define "pilothouse.ownShape" -}}
{{- $ctx := first . }}{{ $config := index . 1 }}{{ $row := last . }}{{ $m := $ctx.run.model -}}
{{- $needed := dict "layers" "num_hidden_layers" "hidden" "hidden_size" "ffn" "intermediate_size" "heads" "num_attention_heads" "vocab" "vocab_size" -}}
{{- $optional := dict "kvGroups" "num_key_value_heads" "headDim" "head_dim" "maxPositions" "max_position_embeddings" "experts" "num_local_experts n_routed_experts num_experts" "topk" "num_experts_per_tok" "expertFfn" "moe_intermediate_size" "sharedExperts" "n_shared_experts" "denseLayers" "first_k_dense_replace" "qLoraRank" "q_lora_rank" "kvLoraRank" "kv_lora_rank" "qkNopeDim" "qk_nope_head_dim" "qkRopeDim" "qk_rope_head_dim" "vHeadDim" "v_head_dim" "mtpLayers" "num_nextn_predict_layers" "window" "sliding_window" -}}
{{- $own := merge (dict) ($row.keys | default dict) -}}
{{- if eq $m.family "nemotronh" -}}
  {{- $pattern := toString $config.hybrid_override_pattern -}}
  {{- if and $config.layers_block_type (kindIs "slice" $config.layers_block_type) -}}
    {{- $pattern = "" }}{{ range $config.layers_block_type }}{{ $pattern = print $pattern (get (dict "mamba" "M" "attention" "*" "moe" "E" "mlp" "-") (toString .) | default "?") }}{{ end -}}
  {{- end -}}
  {{- if not (regexMatch "^[-M*E]*M[-M*E]*$" $pattern) -}}
    {{- include "pilothouse.refuse" (list $ctx "training.modelConfig needs hybrid_override_pattern as a letter for each layer, of M, *, E and -, with at least one M, and has {}" ($pattern | replace "<nil>" "none" | abbrev 40)) -}}
  {{- end -}}
  {{- $_ := set $m "layerPattern" $pattern }}{{ $_ := set $m "gatedMlp" false }}{{ $_ := set $config "num_hidden_layers" (float64 (len $pattern)) -}}
{{- else if and $own.attentionInterval (kindIs "slice" $config.layer_types) -}}
  {{- range $index, $type := $config.layer_types -}}
    {{- if eq (toString $type) "full_attention" }}{{ $_ := set $config "full_attention_interval" (float64 (add1 $index)) }}{{ break }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- if or (and $m.layerPattern (not (contains "E" $m.layerPattern))) (and $own.globalHeadDim (not $config.enable_moe_block)) -}}
  {{- range list "experts" "topk" "expertFfn" "sharedExpertFfn" "expertLatent" }}{{ $_ := set $own . "-" }}{{ end -}}
{{- end -}}
{{- range $field, $keys := merge (dict) $own $needed $optional -}}
  {{- $key := first (splitList " " $keys) }}{{ range splitList " " $keys }}{{ if include "pilothouse.text" (get $config .) }}{{ $key = . }}{{ break }}{{ end }}{{ end -}}
  {{- $json := include "pilothouse.text" (get $config $key) }}{{ $must := hasKey $needed $field -}}
  {{- $most := ternary 4096 100000000 (hasSuffix "ayers" $field) -}}
  {{- $whole := and (kindIs "float64" (get $config $key)) (regexMatch "^[0-9]{1,9}$" $json) (le (int $json) $most) -}}
  {{- $_ := set $m $field (ternary (int $json) 0 $whole) -}}
  {{- $least := has $field (list "sharedExperts" "denseLayers" "mtpLayers") | ternary 0 1 -}}
  {{- $nullable := or (has $field (list "kvGroups" "qLoraRank" "mtpLayers" "expertLatent")) (eq $key "-") (and (eq $field "window") (not (int $row.windows))) -}}
  {{- $must = or $must (and (or (hasKey $own $field) (hasKey ($row.defaults | default dict) $key)) (not $nullable)) -}}
  {{- /* Go reads 4096.0 as 4096, and transformers refuses it. */ -}}
  {{- $fraction := regexFind (printf `"%s"\s*:\s*[0-9]+[.eE][-+0-9eE]*` $key) $m.config | splitList ":" | last | trim -}}
  {{- if and $row (or $json $must) (or $fraction (not $whole) (lt (int $json) $least)) -}}
    {{- include "pilothouse.refuse" (list $ctx "training.modelConfig needs {} as a whole number from {} to {}, and has {}" $key $least $most ($fraction | default (get $config $key | toJson | replace "\"\"" "none") | abbrev 40)) -}}
  {{- end -}}
{{- end -}}
{{- $latent := gt $m.kvLoraRank 0 -}}
{{- $_ := set $m "kvGroups" (ternary 0 ($m.kvGroups | default $m.heads) $latent) -}}
{{- $_ := set $m "headDim" (ternary 0 ($m.headDim | default (div $m.hidden (max $m.heads 1))) $latent) -}}
{{- if $m.experts -}}
  {{- $_ := set $m "expertFfn" ($m.expertFfn | default $m.ffn) -}}
  {{- $_ := set $m "sharedExpertFfn" ($m.sharedExpertFfn | default (mul $m.sharedExperts $m.expertFfn)) -}}
  {{- $_ := set $m "moeLayers" (sub $m.layers $m.denseLayers | max 0) -}}
  {{- with $m.layerPattern }}{{ $_ := set $m "moeLayers" (regexFindAll "E" . -1 | len) }}{{ end -}}
{{- end -}}
{{- $_ := set $m "windowLayers" (empty $row.windows | ternary 0 $m.layers) -}}
{{- with int $row.windows }}{{ $_ := set $m "windowLayers" (sub $m.layers (div $m.layers .)) }}{{ end -}}
{{- if not (and $m.window $m.windowLayers) }}{{ $_ := set $m "window" 0 }}{{ $_ := set $m "windowLayers" 0 }}{{ end -}}
{{- $_ := merge $m (dict "tiedEmbeddings" (eq (toJson $config.tie_word_embeddings) "true") "linearBiases" (not (empty $row.linearBiases))) (pick $row "gpuOnly" "postNorms") -}}
{{- $_ := unset $m "sharedExperts" }}{{ $_ := unset $m "denseLayers" -}}
{{- if or (not $row) $ctx.errors -}}
{{- else if not (has (include "pilothouse.text" $config.tie_word_embeddings | empty | ternary "false" (toJson $config.tie_word_embeddings)) (list "true" "false")) -}}
  {{- include "pilothouse.refuse" (list $ctx "training.modelConfig needs tie_word_embeddings as true or false without quotes, and has {}" (toJson $config.tie_word_embeddings | abbrev 40)) -}}
{{- else if and (not (or $latent $config.head_dim)) (mod $m.hidden $m.heads) -}}
  {{- include "pilothouse.refuse" (list $ctx "training.modelConfig has hidden_size={}, which its {} attention heads do not divide; change either" $m.hidden $m.heads) -}}
{{- else if and $m.kvGroups (mod $m.heads $m.kvGroups) -}}
  {{- include "pilothouse.refuse" (list $ctx "training.modelConfig has {} attention heads, which num_key_value_heads={} does not divide; change either" $m.heads $m.kvGroups) -}}
{{- else if and $m.experts (gt $m.topk $m.experts) -}}
  {{- include "pilothouse.refuse" (list $ctx "training.modelConfig has num_experts_per_tok={}; it must be from 1 to its {} experts" $m.topk $m.experts) -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT MODEL_TYPE FAMILY), and counts as transformers does: without multi-token-prediction layers. */}}
{{- define "pilothouse.ownParameters" -}}
{{- $ctx := first . }}{{ $row := last . }}{{ $m := $ctx.run.model }}{{ $h := $m.hidden -}}
{{- $attention := mul 2 $h $m.headDim (add $m.heads $m.kvGroups) -}}
{{- if $m.kvLoraRank -}}
  {{- $width := mul $m.heads (add $m.qkNopeDim $m.qkRopeDim) -}}
  {{- $query := empty $m.qLoraRank | ternary (mul $h $width) (mul $m.qLoraRank (add $h $width 1)) -}}
  {{- $attention = add $query (mul $m.kvLoraRank (add $h (mul $m.heads (add $m.qkNopeDim $m.vHeadDim)) 1)) (mul $h (add $m.qkRopeDim (mul $m.heads $m.vHeadDim))) -}}
{{- end -}}
{{- if or $row.qkvBias $row.linearBiases }}{{ $attention = add $attention (mul $m.headDim (add $m.heads $m.kvGroups $m.kvGroups)) }}{{ end -}}
{{- if $row.qkNorm }}{{ $attention = add $attention $m.headDim $m.headDim }}{{ end -}}
{{- with $m.indexHeads }}{{ $attention = add $attention (mul $m.indexDim (add (mul . $m.qLoraRank) $h 2)) (mul . $h) }}{{ end -}}
{{- $matrices := empty $m.layerPattern | ternary 3 2 }}{{ $sparse := int $m.moeLayers -}}
{{- $expert := mul $matrices ($m.expertLatent | default $h) $m.expertFfn }}{{ $router := mul $h (add $m.experts (mul 2 $m.expertLatent)) -}}
{{- $dense := sub $m.layers $sparse }}{{ $norms := empty $m.postNorms | ternary 2 4 -}}
{{- /* $others layers have $other in the place of $attention. */ -}}
{{- $others := 0 }}{{ $other := 0 }}{{ $attending := $m.layers -}}
{{- $values := mul $m.linearHeads $m.linearHeadDim }}{{ $convolved := add $values (mul 2 $m.linearGroups $m.linearKeyDim) -}}
{{- $linear := add (mul $h (add $convolved $values $values $m.linearHeads)) (mul $convolved $m.convWidth) (mul 2 $m.linearHeads) -}}
{{- if $m.layerPattern -}}
  {{- $others = regexFindAll "M" $m.layerPattern -1 | len }}{{ $other = add $linear $convolved $values $m.linearHeads -}}
  {{- $dense = regexFindAll "-" $m.layerPattern -1 | len }}{{ $attending = sub $m.layers (add $dense $sparse) }}{{ $norms = 1 -}}
{{- else if $m.attentionInterval -}}
  {{- $others = sub $m.layers (div $m.layers $m.attentionInterval) }}{{ $other = add $linear (mul $h $m.linearHeads) $m.linearHeadDim -}}
  {{- /* Attention and the shared expert each have a gate. */ -}}
  {{- $attention = add $attention (mul $h $m.heads $m.headDim) }}{{ $router = add $router $h -}}
{{- else if $m.globalHeadDim -}}
  {{- /* The keys are the values too. A MoE layer has three more norms, and scales before and after its router. */ -}}
  {{- $others = sub $m.layers $m.windowLayers }}{{ $other = mul $m.globalHeadDim (add (mul $h (add $m.heads $m.heads $m.globalKvGroups)) 2) -}}
  {{- $router = add $router (mul 4 $h) $m.experts -}}
{{- end -}}
{{- if $row.linearBiases -}}
  {{- /* GPT-OSS also has a sink for each head. */ -}}
  {{- $attention = add $attention $h $m.heads }}{{ $expert = add $expert $m.expertFfn $m.expertFfn $h }}{{ $router = add $router $m.experts -}}
{{- end -}}
{{- $rest := add $h (mul $m.vocab $h (ternary 1 2 $m.tiedEmbeddings)) (mul $m.layers $norms $h) (mul (sub $attending $others) $attention) (mul $others $other) (mul $dense $matrices $h $m.ffn) (mul $sparse (add $router (mul $matrices $h (int $m.sharedExpertFfn)))) -}}
{{- $_ := merge $m (dict "totalParams" (add $rest (mul $sparse $m.experts $expert)) "activeParams" (add $rest (mul $sparse $m.topk $expert))) -}}
{{- /* In floating point, since the sum above could have overflowed. */ -}}
{{- if gt (mulf $m.layers (max $h $m.expertLatent $m.convWidth) (addf $m.ffn $values $convolved $m.sharedExpertFfn (mulf $m.indexHeads $m.indexDim) (mulf $m.experts $m.expertFfn) (mulf $m.heads (add $m.headDim $m.vHeadDim $m.globalHeadDim)))) 1e14 -}}
  {{- include "pilothouse.refuse" (list $ctx "training.modelConfig describes a model of over 100 trillion parameters; check its sizes") -}}
{{- end -}}
{{- $billions := ge (int64 $m.totalParams) 1000000000 -}}
{{- $_ := set $m "name" (printf "%s-%d%s" (index . 1 | trimSuffix "_text") (round (divf $m.totalParams (ternary 1e9 1e6 $billions)) 0 | int) (ternary "b" "m" $billions)) -}}
{{- /* These numbers of layers split over a pipeline only in the way that NVIDIA splits them. */ -}}
{{- range $known := $ctx.root.Subcharts.resolver.Files.Get "data/models.yaml" | fromYaml -}}
  {{- if and (eq $known.family $m.family) (eq (int $known.layers) $m.layers) (ge (int $known.mtpLayers) $m.mtpLayers) -}}
    {{- $_ := merge $m (pick $known "layouts" "extraSlots") -}}
    {{- if not $m.mtpLayers }}{{ range $count, $split := $known.layouts }}{{ $_ := set $m.layouts $count (replace "m" "" $split) }}{{ end }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
