"""Operating runs on a cluster: checks before a run, its state, its logs, and pausing or removing it."""
