"""Testing a node's GPUs and links before training."""
