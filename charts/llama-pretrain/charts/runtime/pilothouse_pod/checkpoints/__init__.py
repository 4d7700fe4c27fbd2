"""The trainers' checkpoint folders."""

from pilothouse_pod.moved import names_of

globals()["__getattr__"] = names_of(__name__)
