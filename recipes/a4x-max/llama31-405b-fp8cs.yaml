platform: a4x-max
training:
  model: llama31_405b
  precision: fp8_cs
