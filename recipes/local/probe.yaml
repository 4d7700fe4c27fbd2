# The probe, on four pods of two ranks on this machine.
platform: local
training:
  engine: probe
workload:
  gpus: 8
