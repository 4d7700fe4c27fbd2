"""The stages before and after training: import, data and export."""
