platform: a3ultra
training:
  model: llama3_8b
  precision: bf16
