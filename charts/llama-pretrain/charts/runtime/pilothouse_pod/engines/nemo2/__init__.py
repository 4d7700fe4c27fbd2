"""The nemo2 engine: its command, and what runs in its ranks."""
