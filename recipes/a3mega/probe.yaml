# Measures the GPUs and links of two nodes, or of as many as workload.gpus fills, and names the bad ones.
platform: a3mega
training:
  engine: probe
