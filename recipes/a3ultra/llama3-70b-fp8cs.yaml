platform: a3ultra
training:
  model: llama3_70b
  precision: fp8_cs
