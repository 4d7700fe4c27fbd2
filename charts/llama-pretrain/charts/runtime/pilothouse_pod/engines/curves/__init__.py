"""A run's curves in TensorBoard and Weights & Biases, which go on across restarts and phases."""
