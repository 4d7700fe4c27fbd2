# Two pods of two ranks on this machine.
platform: local
training:
  engine: smoke
