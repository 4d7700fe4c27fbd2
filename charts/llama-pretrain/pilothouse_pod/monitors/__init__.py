"""What watches an attempt."""
