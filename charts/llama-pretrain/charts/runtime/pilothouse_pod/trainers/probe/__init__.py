"""The probe's work on a node's GPUs."""
