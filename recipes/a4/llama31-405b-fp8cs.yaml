platform: a4
training:
  model: llama31_405b
  precision: fp8_cs
