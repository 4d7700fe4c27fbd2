platform: a4x
training:
  model: llama3_70b
  precision: fp8_cs
