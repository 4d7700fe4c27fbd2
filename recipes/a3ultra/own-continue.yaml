# A published model, trained further on your text. --model replaces the model and its weights; see docs/train/continue.md.
platform: a3ultra
training:
  mode: train
  model: llama3_8b
  weights: meta-llama/Meta-Llama-3-8B
  precision: bf16
  tokens: 1B
  learningRate: 2.0e-5
  data: {raw: [/shared/text]}
  finetune: {folder: /shared/prepared}
  checkpoint: {folder: /shared/own-continue/checkpoints}
  export: {folder: /shared/own-continue/export}
# Both must exist in the namespace: a ReadWriteMany claim, and a Secret whose key "token" may read the gated model.
volumes:
  pvcMounts: [{claimName: shared, mountPath: /shared}]
workload:
  hfTokenSecret: hf-token
