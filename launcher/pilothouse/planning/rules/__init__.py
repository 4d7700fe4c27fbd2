"""What would keep a run from starting."""
