platform: a4x
training:
  model: llama3_8b
  precision: fp8_mx
