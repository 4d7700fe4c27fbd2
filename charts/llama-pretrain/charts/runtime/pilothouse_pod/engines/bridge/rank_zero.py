"""What rank 0 does for all ranks."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def say(line: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(line, flush=True)


def warn(text: str) -> None:
    say(f"[pilothouse] warning: {text}")


def from_rank_0(find: Callable[[], T]) -> T:
    import torch

    found: list[Any] = [find() if os.environ["RANK"] == "0" else None]
    torch.distributed.broadcast_object_list(found, src=0)
    value: T = found[0]
    return value
