platform: a3mega
training:
  model: llama31_405b
  precision: fp8_cs
