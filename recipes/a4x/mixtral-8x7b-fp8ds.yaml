platform: a4x
training:
  engine: nemo2
  model: mixtral_8x7b
  precision: fp8_ds
