"""Deciding, without a GPU, whether a run can start, whether it fits, and which layout would serve it best."""
