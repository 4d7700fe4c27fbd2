# Runs the test for faulty and slow nodes on this machine, as four pods with two processes each.
platform: local
training:
  engine: probe
workload:
  gpus: 8
