# A regression suite that needs no GPU. It trains a tiny Llama with torchrun, in several layouts.
#
#   pilothouse matrix run matrices/local-smoke.yaml --local
#
# Every layout must give the losses that are stored in golden/local-smoke.json. On one machine the layouts agree to
# about 1e-6, but different CPUs round differently, so that check has a tolerance. The resume check compares two runs
# on the same machine, so it allows no difference.
spec:
  name: "smoke_tp{training.parallelism.tp}_pp{training.parallelism.pp}\
         {'_resume' if check.resume else ''}\
         {'_reshard_tp'+str(check.reshard.tp)+'_pp'+str(check.reshard.pp) if check.reshard.tp else ''}"
  recipe: smoke
  platform: local
  workload.gpus: "{training.parallelism.tp * training.parallelism.pp}"
  workload.timeLimit: 10m
  training.steps: 8
  training.globalBatchSize: 16
  training.parallelism: {tp: 1, pp: 1}
  check.resume: false
  check.reshard: {tp: null, pp: null}
products:
  - training.parallelism.tp: [1, 2]
    training.parallelism.pp: [1, 2]
    check.golden: golden/local-smoke.json
    check.tolerance: 0.001
  - check.resume: true
  - training.parallelism: {tp: 2, pp: 2}
    check.reshard: {tp: 1, pp: 4}
    check.golden: golden/local-smoke.json
    check.tolerance: 0.001
