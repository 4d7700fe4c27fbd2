"""A run's memory and speed."""
