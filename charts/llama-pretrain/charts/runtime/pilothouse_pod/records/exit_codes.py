"""Exit codes that the JobSet's failure policy acts on (templates/jobset.yaml). Any other non-zero code is a fault."""

import errno
import sys

FAULT = 1  # restart, up to workload.max_workload_restarts
FATAL = 42  # a restart cannot help: fail the JobSet at once
INTERRUPTED = 143  # stopped from outside: restart, and do not count it
# Write errors that a restart cannot fix. Any other may be a passing fault of the mount.
LASTING_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOSPC, errno.EDQUOT)


class ConfigError(ValueError):
    """Input that no restart can fix."""


def restarts(code: int, counted: int, max_restarts: int) -> bool:
    """The failure policy: whether another attempt follows this exit, after `counted` restarts for faults."""
    return code == INTERRUPTED or (code not in (0, FATAL) and counted < max_restarts)


def refuse(reason: str) -> int:
    """Prints the line that the supervisor reads as a bad configuration, and returns the code to exit with."""
    sys.stderr.write(f"pilothouse: invalid configuration: {reason}\n")
    sys.stderr.flush()
    return FATAL
