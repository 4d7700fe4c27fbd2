"""`pilothouse rehearse`: a small copy of a run, taken from its data to its export on this machine."""
