"""What a pod checks and readies before an attempt."""
