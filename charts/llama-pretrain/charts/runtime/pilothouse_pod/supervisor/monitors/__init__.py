"""What watches the trainer while it runs."""
