# The families whose config.json we can size, by its model_type. Source: the models of transformers 5.8.1, and their
# bridges in Megatron-Bridge v0.5.1.
#   family    as in models.yaml
#   defaults  what transformers takes for a key that is absent
#   rope      the kinds of RoPE scaling that the trainer builds
#   needs     settings that the trainer would ignore, each with the one value that is then right
llama: {family: llama, rope: [llama3, linear, yarn], needs: {attention_bias: false, mlp_bias: false}}
mistral: {family: mistral, defaults: {num_key_value_heads: 8, sliding_window: 4096}, rope: [linear], windows: all}
mixtral: {
  family: mixtral, defaults: {num_key_value_heads: 8, num_local_experts: 8, num_experts_per_tok: 2}, rope: [linear, yarn],
  windows: all}
qwen2: {family: qwen2, defaults: {num_key_value_heads: 32}, qkvBias: true, rope: [linear, yarn], needs: {use_sliding_window: false}}
qwen3: {
  family: qwen, defaults: {num_key_value_heads: 32, head_dim: 128}, qkNorm: true, rope: [linear, yarn],
  needs: {attention_bias: false, use_sliding_window: false}}
qwen3_moe: {
  family: qwen, defaults: {num_key_value_heads: 4, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768},
  qkNorm: true, rope: [linear, yarn],
  needs: {attention_bias: false, use_sliding_window: false, decoder_sparse_step: 1, mlp_only_layers: []}}
deepseek_v3: {
  family: deepseek, rope: [yarn], needs: {attention_bias: false, tie_word_embeddings: false},
  defaults: {
    n_routed_experts: 256, n_shared_experts: 1, num_experts_per_tok: 8, moe_intermediate_size: 2048, first_k_dense_replace: 3,
    q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}}
gpt_oss: {
  family: gpt_oss, linearBiases: true, rope: [yarn], windows: alternate, needs: {attention_bias: true, tie_word_embeddings: false},
  defaults: {num_key_value_heads: 8, head_dim: 64, num_local_experts: 128, num_experts_per_tok: 4, sliding_window: 128}}
