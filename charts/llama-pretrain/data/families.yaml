# The families whose config.json we can size, by its model_type. Source: the models of transformers 5.8.1, and their
# bridges in Megatron-Bridge v0.5.1. tests/models compares the two for each family and kind of RoPE scaling.
#   family    as in models.yaml
#   class     what `architectures` names, less ForCausalLM. Bridge goes by that, and transformers by model_type
#   defaults  what transformers takes for a key that is absent. num_experts stands for its other names too
#   rope      the kinds of RoPE scaling that the trainer builds
#   needs     settings that the trainer would ignore, each with the one value that is then right
#   windows   the layers that have sliding_window: all, or alternate from the first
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
deepseek_v3: {
  family: deepseek, class: DeepseekV3, rope: [yarn],
  needs: {
    attention_bias: false, tie_word_embeddings: false, norm_topk_prob: true, rope_interleave: true, scoring_func: sigmoid,
    topk_method: noaux_tc, moe_layer_freq: 1},
  defaults: {
    num_experts: 256, n_shared_experts: 1, num_experts_per_tok: 8, moe_intermediate_size: 2048, first_k_dense_replace: 3,
    n_group: 8, topk_group: 4, num_nextn_predict_layers: 0,
    q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}}
gpt_oss: {
  family: gpt_oss, class: GptOss, linearBiases: true, rope: [linear, yarn], windows: alternate,
  needs: {attention_bias: true, tie_word_embeddings: false, swiglu_limit: 7},
  defaults: {num_key_value_heads: 8, head_dim: 64, num_experts: 128, num_experts_per_tok: 4, sliding_window: 128}}
