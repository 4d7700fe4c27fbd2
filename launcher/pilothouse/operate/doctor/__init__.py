"""Whether a cluster can start a run."""
