platform: a4x
training:
  model: llama3_70b
  precision: bf16
