# Trains a tiny Llama on two nodes, to check that the image, the GPU network, the queue and the bucket work.
platform: a3mega
training:
  engine: smoke
