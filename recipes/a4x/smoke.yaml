# Two nodes train a tiny Llama over NCCL, to prove the image, NVLink, RDMA, the queue and the bucket.
platform: a4x
training:
  engine: smoke
