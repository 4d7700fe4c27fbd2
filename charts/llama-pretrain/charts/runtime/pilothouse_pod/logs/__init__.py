"""Reading a trainer's output: steps, and failures."""
