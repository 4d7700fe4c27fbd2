"""FLOPs, and the figures that follow from step times."""
