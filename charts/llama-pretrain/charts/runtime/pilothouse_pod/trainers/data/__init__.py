"""The data stage for the user's own files. It is the same for every engine, and needs no GPU and no Megatron."""
