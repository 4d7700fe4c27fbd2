"""The bridge engine: its command, and what runs in its ranks."""
