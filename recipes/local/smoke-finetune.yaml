# Fine-tunes a tiny Llama on this machine. It makes a base model, packs some examples, and trains all the weights.
# For LoRA, add --set training.task=lora.
platform: local
training:
  engine: smoke
  task: sft
artifacts:
  folder: /artifacts  # `pilothouse run` maps this path to its --out folder
