# Three stages on this machine: a base model, packed examples, then SFT. For LoRA, --set training.task=lora.
platform: local
training:
  engine: smoke
  task: sft
artifacts:
  folder: /artifacts  # `pilothouse run` puts --out here
