platform: a3mega
training:
  model: llama3_70b
  task: lora
  precision: bf16
  finetune:
    folder: /shared/finetune
# Both must exist in the namespace: a ReadWriteMany claim, and a Secret whose key "token" may read the gated model.
volumes:
  pvcMounts: [{claimName: shared, mountPath: /shared}]
workload:
  hfTokenSecret: hf-token
