"""Exit codes that the JobSet's failure policy acts on (templates/jobset.yaml). Any other non-zero code is a fault."""

import sys

FAULT = 1  # restart, up to workload.max_workload_restarts
FATAL = 42  # a restart cannot help: fail the JobSet at once
INTERRUPTED = 143  # stopped from outside: restart, and do not count it


def refuse(reason: str) -> int:
    """Prints the line by which the supervisor knows a bad configuration, and returns the code to exit with."""
    sys.stderr.write(f"pilothouse: invalid configuration: {reason}\n")
    sys.stderr.flush()
    return FATAL
