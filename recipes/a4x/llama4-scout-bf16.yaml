platform: a4x
training:
  engine: nemo2
  model: llama4_scout_e16
  precision: bf16
