platform: a4x
training:
  model: qwen3_235b_a22b
  precision: fp8_mx
