"""The cluster itself: whether it can start a run, and whether its nodes are sound."""
