platform: a4x-max
training:
  model: deepseek_v3
  precision: fp8_mx
