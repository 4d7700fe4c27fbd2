"""What a run is doing, and why it waits or failed."""
