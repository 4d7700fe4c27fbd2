platform: a4
training:
  model: llama3_70b
  precision: fp8_mx
