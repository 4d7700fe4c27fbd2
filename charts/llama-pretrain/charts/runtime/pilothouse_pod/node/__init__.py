"""This pod: its processes, environment, ranks and stages."""
