platform: a4x-max
training:
  model: qwen3_30b_a3b
  precision: fp8_mx
