"""Testing every node of a queue."""
