platform: a3mega
training:
  model: llama3_8b
  precision: fp8_cs
