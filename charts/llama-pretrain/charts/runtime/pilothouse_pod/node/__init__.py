"""This pod: its processes, sockets, environment and ranks."""
