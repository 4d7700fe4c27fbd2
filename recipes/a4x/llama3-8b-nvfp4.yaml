platform: a4x
training:
  model: llama3_8b
  precision: nvfp4
