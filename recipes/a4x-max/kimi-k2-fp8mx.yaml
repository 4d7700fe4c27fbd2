platform: a4x-max
training:
  model: kimi_k2
  precision: fp8_mx
