# NVIDIA has published no layout for this GPU, so the run uses the one published for H100 and B200.
platform: a4x-max
training:
  engine: nemo2
  model: llama4_maverick_e128
  task: sft
  precision: bf16
  finetune:
    folder: /shared/finetune
# Create two things in the namespace first: a ReadWriteMany PersistentVolumeClaim named shared, and a Secret named
# hf-token. Under the key "token", the Secret holds a Hugging Face token that may read the model.
volumes:
  pvcMounts: [{claimName: shared, mountPath: /shared}]
workload:
  hfTokenSecret: hf-token
