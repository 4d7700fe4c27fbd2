platform: a4x
training:
  model: llama31_405b
  precision: fp8_mx
