# Which layout trains Llama 3.1 405B fastest on 256 GB200 GPUs?
#
#   pilothouse matrix expand matrices/a4x-405b-layouts.yaml
#   pilothouse matrix run matrices/a4x-405b-layouts.yaml --queue QUEUE --bucket BUCKET
#
# Layouts that break a rule or do not fit in memory are listed as skipped and take no GPU.
spec:
  name: "405b_tp{training.parallelism.tp}_pp{training.parallelism.pp}_cp{training.parallelism.cp}\
         _vp{training.parallelism.vp}"
  recipe: llama31-405b-fp8mx
  platform: a4x
  workload.gpus: 256
  workload.timeLimit: 90m
  training.steps: 20  # the first ten are warm-up, and are not timed
  training.parallelism.cp: 1
products:
  # NVIDIA's own layout comes first. If it misses the published speed, the cluster is slow and the ranking means little.
  - training.parallelism: {tp: 4, pp: 16, vp: 8}
    check.throughput: published
    check.floor: 95%
  - training.parallelism.tp: [4]
    training.parallelism.pp: [16]
    training.parallelism.vp: [2, 4]
  - training.parallelism.tp: [4, 8]
    training.parallelism.pp: [8]
    training.parallelism.cp: [1, 2]
    training.parallelism.vp: [4, 8]
  - training.parallelism.tp: [2, 8]
    training.parallelism.pp: [16]
    training.parallelism.vp: [8]
