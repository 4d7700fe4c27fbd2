platform: a4x-max
training:
  model: llama3_8b
  precision: fp8_mx
