"""Reading and fetching what a run has stored."""
