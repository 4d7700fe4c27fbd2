"""Test matrices and sweeps, in Megatron-LM's format of a `spec` with `products`."""
