platform: a4x
training:
  model: deepseek_v3
  precision: fp8_mx
