platform: a4x
training:
  engine: nemo2
  model: gpt3_175b
  precision: fp8_ds
