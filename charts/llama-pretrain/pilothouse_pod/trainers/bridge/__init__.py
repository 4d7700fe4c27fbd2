"""The stages before a Megatron-Bridge fine-tune. Training itself is the image's run_script.py."""
