"""A tiny Llama that takes Megatron-Bridge's overrides and writes its logs."""
