platform: a4x
training:
  engine: nemo2
  model: llama4_maverick_e128
  precision: bf16
