platform: a4x-max
training:
  model: qwen3_235b_a22b
  precision: fp8_mx
