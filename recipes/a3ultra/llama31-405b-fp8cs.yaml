platform: a3ultra
training:
  model: llama31_405b
  precision: fp8_cs
