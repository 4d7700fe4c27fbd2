# Tests the GPUs and the network of two nodes, and names any node that is faulty or slow.
# Raise workload.gpus to test more nodes.
platform: a4x-max
training:
  engine: probe
