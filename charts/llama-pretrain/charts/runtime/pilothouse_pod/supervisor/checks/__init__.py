"""What the supervisor checks before it starts the trainer. `preflight.CHECKS` gives the order."""
