"""The smoke engine: its command, and a small Llama trainer in plain torch."""
