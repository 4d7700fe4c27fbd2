platform: a3mega
training:
  model: llama3_70b
  precision: fp8_cs
