platform: a4x
training:
  model: gpt_oss_120b
  precision: fp8_mx
