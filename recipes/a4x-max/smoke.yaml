# Trains a tiny Llama on two nodes, to check that the image, NVLink, RDMA, the queue and the bucket work.
platform: a4x-max
training:
  engine: smoke
