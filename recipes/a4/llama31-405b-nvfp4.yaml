platform: a4
training:
  model: llama31_405b
  precision: nvfp4
