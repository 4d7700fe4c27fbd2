platform: a4x-max
training:
  model: gpt_oss_120b
  precision: bf16
