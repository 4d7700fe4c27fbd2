"""Errors that reach the user as one message, without a traceback."""


class PilothouseError(Exception):
    """Something outside the user's input failed: the cluster, a bucket, a tool."""

    exit_code = 1


class InputError(PilothouseError):
    """Bad input. The message gives the value, the rule and a way out."""

    exit_code = 2
