"""Installing, changing and removing releases."""
