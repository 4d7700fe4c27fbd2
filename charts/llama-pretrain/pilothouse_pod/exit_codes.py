"""Exit codes that the JobSet's failure policy acts on (templates/jobset.yaml). Any other non-zero code is a fault."""

FAULT = 1  # restart, up to workload.max_workload_restarts
FATAL = 42  # a restart cannot help: fail the JobSet at once
INTERRUPTED = 143  # stopped from outside: restart, and do not count it
