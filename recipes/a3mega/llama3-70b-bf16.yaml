platform: a3mega
training:
  model: llama3_70b
  precision: bf16
