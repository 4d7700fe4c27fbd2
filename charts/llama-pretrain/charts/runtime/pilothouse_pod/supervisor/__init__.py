"""The container's command: a pure state machine, the loop that runs it, and the line to the other pods."""
