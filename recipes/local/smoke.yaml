# Trains a tiny Llama on this machine, as two pods with two processes each.
platform: local
training:
  engine: smoke
