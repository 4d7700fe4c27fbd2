"""The user's data files, and the records in them. The data stage reads them all, and `plan` a sample."""
