platform: a3ultra
training:
  model: llama3_70b
  precision: bf16
