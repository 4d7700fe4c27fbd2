"""Test matrices, sweeps and the tuner."""
