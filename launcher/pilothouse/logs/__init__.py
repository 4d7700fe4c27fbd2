"""Reading logs, for `logs`, `report`, `diagnose` and `stacks`.

A log is read as chunks: bytes that hold whole lines, end with a newline and have no colour codes.

    files.py      opens any saved log as chunks; cloud.py converts exports from Cloud Logging for it
    segments.py   reads a pod's log, or its end, from a run folder
    lines.py      finds the line at an offset of a chunk, and reads its time
    trainers.py   turns chunks into events, with the pod's own parser and readers for other trainers
    sizes.py      reads the batch size, sequence length and GPU count; endings.py reads how the run ended
    stored.py     is `pilothouse logs` for a run folder, and live.py for a release
"""
