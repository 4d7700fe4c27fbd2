platform: a4x
training:
  engine: nemo2
  model: nemotron4_340b
  precision: fp8_ds
