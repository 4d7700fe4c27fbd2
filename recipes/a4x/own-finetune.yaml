# LoRA on your conversations. --model replaces the model and its weights; see docs/train/finetune.md.
platform: a4x
training:
  mode: train
  task: lora
  model: llama3_70b
  weights: meta-llama/Meta-Llama-3-70B-Instruct
  precision: bf16
  steps: 1000
  data: {chat: [/shared/chat.jsonl]}
  finetune: {folder: /shared/prepared}
  checkpoint: {folder: /shared/own-finetune/checkpoints}
  export: {folder: /shared/own-finetune/export}
# Both must exist in the namespace: a ReadWriteMany claim, and a Secret whose key "token" may read the gated model.
volumes:
  pvcMounts: [{claimName: shared, mountPath: /shared}]
workload:
  hfTokenSecret: hf-token
