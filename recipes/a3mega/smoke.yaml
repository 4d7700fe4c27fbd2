# Two nodes train a tiny Llama over NCCL, to prove the image, network, queue and bucket.
platform: a3mega
training:
  engine: smoke
