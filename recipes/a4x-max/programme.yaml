# Pre-trains a new model, anneals it, extends its context, tunes it on chat and aligns it. --model replaces the model,
# and the planner then chooses the layouts. See docs/train/programme.md.
platform: a4x-max
training:
  mode: train
  model: llama3_8b
  weights: random
  precision: bf16
  schedule: wsd
  sequenceLength: 4096
  finetune: {folder: /shared/prepared}
  checkpoint: {folder: /shared/programme/checkpoints}
  export: {folder: /shared/programme/export}
phases:
  - name: main
    training:
      tokens: 4T
      data: {raw: [0.85, /shared/text/web, 0.15, /shared/text/code]}
  - name: anneal
    training:
      tokens: 400B
      decay: 1
      data: {raw: [0.5, /shared/text/web, 0.5, /shared/text/best]}
  - name: long
    inherit: weights
    workload: {gpus: 128}
    training:
      tokens: 50B
      sequenceLength: 65536
      rope: {base: 5000000}
      parallelism: {tp: 1, pp: 1, cp: 2}
      microBatchSize: 1
      data: {raw: [/shared/text/books]}
  - name: chat
    workload: {gpus: 32}
    training:
      task: sft
      epochs: 2
      parallelism: {tp: 1, pp: 1}
      # The same vocabulary, with a chat template.
      data: {chat: [/shared/text/chat], tokenizer: meta-llama/Meta-Llama-3-8B-Instruct}
  - name: align
    workload: {gpus: 32}
    training:
      task: dpo
      epochs: 1
      parallelism: {tp: 1, pp: 1}
      data: {chat: [/shared/text/pairs]}
# Create two things in the namespace first: a ReadWriteMany PersistentVolumeClaim named shared, and a Secret named
# hf-token. Under the key "token", the Secret holds a Hugging Face token that may read the model.
volumes:
  pvcMounts: [{claimName: shared, mountPath: /shared}]
workload:
  gpus: 256
  hfTokenSecret: hf-token
