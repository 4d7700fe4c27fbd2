platform: a4x-max
training:
  model: gpt_oss_120b
  precision: fp8_mx
