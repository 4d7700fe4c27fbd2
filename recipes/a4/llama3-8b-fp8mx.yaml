platform: a4
training:
  model: llama3_8b
  precision: fp8_mx
