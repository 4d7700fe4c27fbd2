platform: a3mega
training:
  engine: nemo2
  model: llama4_maverick_e128
  task: sft
  precision: bf16
  finetune:
    folder: /shared/finetune
# Both must exist in the namespace: a ReadWriteMany claim, and a Secret whose key "token" may read the gated model.
volumes:
  pvcMounts: [{claimName: shared, mountPath: /shared}]
workload:
  hfTokenSecret: hf-token
