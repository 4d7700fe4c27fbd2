"""Looking at a run's data from outside its pods."""
