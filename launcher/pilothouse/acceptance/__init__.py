"""`pilothouse accept`: the probe on every node of a queue, and perhaps a benchmark."""
