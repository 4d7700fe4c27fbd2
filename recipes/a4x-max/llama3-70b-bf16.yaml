platform: a4x-max
training:
  model: llama3_70b
  precision: bf16
