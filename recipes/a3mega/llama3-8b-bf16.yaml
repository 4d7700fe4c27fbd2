platform: a3mega
training:
  model: llama3_8b
  precision: bf16
