"""What lets the real Megatron-Bridge train on a machine that lacks CUDA, Transformer Engine or ModelOpt.

Each is replaced only where it is missing. This code runs in the ranks and stages of a local run, and is not in the
chart, so no pod on a cluster has it.
"""

from typing import Any


def nothing(*_: Any, **__: Any) -> None:
    return None
