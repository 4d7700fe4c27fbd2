"""What a run is: the table of settings, `resolve()` and the resolved run. The command imports this too."""
