# Measures the GPUs and links of two nodes, or of as many as workload.gpus fills, and names the bad ones.
platform: a4x
training:
  engine: probe
