platform: a4x
training:
  model: qwen3_30b_a3b
  precision: fp8_mx
