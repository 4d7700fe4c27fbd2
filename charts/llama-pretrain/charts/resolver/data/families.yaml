# The families whose config.json we can size, by its model_type. Source: the models of transformers 5.8.1, and their
# bridges in Megatron-Bridge v0.5.1. tests/models compares the two for each family and kind of RoPE scaling.
#   family    as in models.yaml
#   class     what `architectures` names, less ForCausalLM. Bridge goes by that, and transformers by model_type
#   defaults  what transformers takes for a key that is absent. num_experts stands for its other names too
#   rope      the kinds of RoPE scaling that the trainer builds
#   needs     settings that the trainer would ignore, each with the one value that is then right
#   windows   the layers that have sliding_window: all, or all but every Nth
#   keys      fields of `Model` with a key of this family's own, or - for none
#   sizedWith a config with another value for one of these is not sized
llama: {family: llama, class: Llama, rope: [llama3, linear, yarn], needs: {attention_bias: false, mlp_bias: false}}
mistral: {
  family: mistral, class: Mistral, defaults: {num_key_value_heads: 8, sliding_window: 4096}, rope: [linear], windows: all}
mixtral: {
  family: mixtral, class: Mixtral, defaults: {num_key_value_heads: 8, num_experts: 8, num_experts_per_tok: 2},
  rope: [linear, yarn], windows: all, needs: {router_jitter_noise: 0}}
qwen2: {
  family: qwen2, class: Qwen2, defaults: {num_key_value_heads: 32}, qkvBias: true, rope: [linear, yarn],
  needs: {use_sliding_window: false}}
qwen3: {
  family: qwen, class: Qwen3, defaults: {num_key_value_heads: 32, head_dim: 128}, qkNorm: true, rope: [linear, yarn],
  needs: {attention_bias: false, use_sliding_window: false}}
qwen3_moe: {
  family: qwen, class: Qwen3Moe, qkNorm: true, rope: [linear, yarn],
  defaults: {num_key_value_heads: 4, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768, norm_topk_prob: false},
  needs: {attention_bias: false, use_sliding_window: false, decoder_sparse_step: 1, mlp_only_layers: []}}
deepseek_v3: &deepseek
  family: deepseek
  class: DeepseekV3
  rope: [yarn]
  needs: &routing {
    attention_bias: false, tie_word_embeddings: false, norm_topk_prob: true, rope_interleave: true, scoring_func: sigmoid,
    topk_method: noaux_tc, moe_layer_freq: 1}
  defaults: {
    num_experts: 256, n_shared_experts: 1, num_experts_per_tok: 8, moe_intermediate_size: 2048, first_k_dense_replace: 3,
    n_group: 8, topk_group: 4, num_nextn_predict_layers: 0,
    q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}
kimi_k2: {<<: *deepseek, family: kimi}
gpt_oss: {
  family: gpt_oss, class: GptOss, linearBiases: true, rope: [linear, yarn], windows: 2,
  needs: {attention_bias: true, tie_word_embeddings: false, swiglu_limit: 7},
  defaults: {num_key_value_heads: 8, head_dim: 64, num_experts: 128, num_experts_per_tok: 4, sliding_window: 128}}
glm_moe_dsa: {
  family: glm5, class: GlmMoeDsa, gpuOnly: true, rope: [], needs: *routing, sizedWith: {index_topk_freq: 1},
  keys: {denseLayers: first_k_dense_replace, indexHeads: index_n_heads, indexDim: index_head_dim, mtpLayers: "-"},
  defaults: {
    num_experts: 256, n_shared_experts: 1, num_experts_per_tok: 8, moe_intermediate_size: 2048, n_group: 1, topk_group: 1,
    num_nextn_predict_layers: 0, index_n_heads: 32, index_head_dim: 128,
    q_lora_rank: 2048, kv_lora_rank: 512, qk_nope_head_dim: 192, qk_rope_head_dim: 64, v_head_dim: 256}}
qwen3_5_text: &delta
  {family: qwen, class: Qwen3_5, gpuOnly: true, qkNorm: true, rope: [],
  needs: {attention_bias: false, partial_rotary_factor: 0.25, norm_topk_prob: true, decoder_sparse_step: 1, mlp_only_layers: []},
  keys: &deltaKeys {
    attentionInterval: full_attention_interval, linearHeads: linear_num_value_heads, linearHeadDim: linear_value_head_dim,
    linearGroups: linear_num_key_heads, linearKeyDim: linear_key_head_dim, convWidth: linear_conv_kernel_dim,
    mtpLayers: num_nextn_predict_layers mtp_num_hidden_layers},
  defaults: &deltaDefaults {
    num_key_value_heads: 4, head_dim: 256, full_attention_interval: 4, linear_num_value_heads: 32, linear_value_head_dim: 128,
    linear_num_key_heads: 16, linear_key_head_dim: 128, linear_conv_kernel_dim: 4}}
qwen3_next: {
  <<: *delta, class: Qwen3Next, keys: &nextKeys {<<: *deltaKeys, sharedExpertFfn: shared_expert_intermediate_size},
  defaults: &nextDefaults {
    <<: *deltaDefaults, num_key_value_heads: 2, num_experts: 512, num_experts_per_tok: 10, moe_intermediate_size: 512,
    shared_expert_intermediate_size: 512}}
qwen3_5_moe_text: {
  <<: *delta, class: Qwen3_5Moe, keys: {<<: *nextKeys, ffn: moe_intermediate_size},
  defaults: {<<: *nextDefaults, num_experts: 256, num_experts_per_tok: 8}}
nemotron_h: {
  family: nemotronh, class: NemotronH, gpuOnly: true, rope: [],
  needs: {
    attention_bias: false, mlp_bias: false, use_bias: false, mamba_proj_bias: false, use_conv_bias: true, conv_kernel: 4,
    mlp_hidden_act: relu2, mamba_hidden_act: silu, norm_topk_prob: true, tie_word_embeddings: false, sliding_window: null,
    mtp_hybrid_override_pattern: "*E", mtp_layers_block_type: [attention, moe]},
  keys: {
    linearHeads: mamba_num_heads, linearHeadDim: mamba_head_dim, linearGroups: mamba_n_groups n_groups, linearKeyDim: ssm_state_size,
    convWidth: conv_kernel, sharedExpertFfn: moe_shared_expert_intermediate_size, expertLatent: moe_latent_size},
  defaults: {
    num_key_value_heads: 8, head_dim: 128, mamba_num_heads: 128, mamba_head_dim: 64, n_groups: 8, ssm_state_size: 128, conv_kernel: 4,
    num_experts: 8, n_shared_experts: 1, num_experts_per_tok: 2, moe_intermediate_size: 7688,
    moe_shared_expert_intermediate_size: 7688, n_group: 1, topk_group: 1, num_nextn_predict_layers: 0}}
gemma: &gemma
  {family: gemma, class: Gemma, gpuOnly: true, rope: [],
  needs: &gemmaNeeds {hidden_act: gelu, attention_bias: false, tie_word_embeddings: true, use_bidirectional_attention: false},
  defaults: &gemmaDefaults {num_key_value_heads: 16, head_dim: 256, tie_word_embeddings: true, hidden_act: gelu_pytorch_tanh}}
gemma2: {
  <<: *gemma, family: gemma2, class: Gemma2, postNorms: true, windows: 2,
  needs: &tanh {<<: *gemmaNeeds, hidden_act: gelu_pytorch_tanh, hidden_activation: gelu_pytorch_tanh},
  defaults: &windowed {<<: *gemmaDefaults, num_key_value_heads: 4, sliding_window: 4096}}
gemma3_text: {
  <<: *gemma, family: gemma3, class: Gemma3, postNorms: true, qkNorm: true, windows: 6, rope: [linear],
  needs: {<<: *tanh, sliding_window_pattern: 6, attn_logit_softcapping: null, final_logit_softcapping: null},
  defaults: {<<: *windowed, num_attention_heads: 8, vocab_size: 262208, max_position_embeddings: 131072}}
gemma4_text: {
  <<: *gemma, family: gemma4, class: Gemma4, postNorms: true, qkNorm: true, windows: 6, rope: [proportional],
  needs: {<<: *tanh, attention_k_eq_v: true, use_bidirectional_attention: vision},
  sizedWith: {hidden_size_per_layer_input: 0, num_kv_shared_layers: 0},
  keys: {
    globalHeadDim: global_head_dim, globalKvGroups: num_global_key_value_heads, experts: num_experts, topk: top_k_experts,
    expertFfn: moe_intermediate_size, sharedExpertFfn: intermediate_size},
  defaults: {<<: *windowed, sliding_window: 512, global_head_dim: 512, attention_k_eq_v: false, hidden_size_per_layer_input: 256}}
