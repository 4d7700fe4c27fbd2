"""What a pod reads from the trainer's output, and what it publishes: logs, summaries, alerts and metrics."""
