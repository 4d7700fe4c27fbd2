"""`pilothouse accept`: testing every node of a queue."""
