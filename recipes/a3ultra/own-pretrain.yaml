# A new model, from your text. --model replaces the model; see docs/train/pretrain.md.
platform: a3ultra
training:
  mode: train
  model: llama3_8b
  precision: bf16
  tokens: 10B
  learningRate: 3.0e-4
  data: {raw: [/shared/text]}
  finetune: {folder: /shared/prepared}
  checkpoint: {folder: /shared/own-pretrain/checkpoints}
  export: {folder: /shared/own-pretrain/export}
# Both must exist in the namespace: a ReadWriteMany claim, and a Secret whose key "token" may read the gated model.
volumes:
  pvcMounts: [{claimName: shared, mountPath: /shared}]
workload:
  hfTokenSecret: hf-token
