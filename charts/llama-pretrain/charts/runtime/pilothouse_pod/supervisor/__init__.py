"""The container's command: a pure state machine, the loop that runs it, and the line to the other pods."""

from pilothouse_pod.moved import names_of

globals()["__getattr__"] = names_of(__name__)
