platform: a3mega
training:
  model: llama31_405b
  precision: bf16
