"""Whether a checkpoint is whole, from the names and sizes of its files and from the few that are small.

torch's .metadata says where in which shard each tensor lies, so a short or missing shard shows without being read.
It also holds each tensor's checksum, which is checked as the tensor is loaded. SUMS_FILE covers all the other files.
"""

import enum
import hashlib
import io
import json
import pickle
import pickletools
import re
import zipfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

TRACKER = "latest_checkpointed_iteration.txt"
BRIDGE_TRACKER = "latest_train_state.pt"  # a copy of train_state.pt, which Megatron-Bridge reads first
TRAIN_STATE = "train_state.pt"
METADATA = ".metadata"
SHARD = ".distcp"
SUMS_FILE = "pilothouse-checksums.sha256"  # in the form of sha256sum
SET_ASIDE = "set-aside"
WHY_ASIDE = "why-set-aside.txt"
MAX_INDEX_BYTES = 2**30  # a larger .metadata is taken on trust


@dataclass(frozen=True, kw_only=True)
class Convention:
    """How a trainer names and finishes its checkpoints."""

    pattern: str
    template: str
    behind: int = 0  # the number in the name is this much less than the steps done
    inner: str = ""  # the subfolder that holds torch's files
    last_file: str = ""  # the file that is written after all shards
    unfinished: str = ""  # the suffix of a file that lies beside the checkpoint until it is complete
    tracked: bool = False  # tracker files name the one to load

    def step_of(self, name: str) -> int | None:
        match = re.fullmatch(self.pattern, name)
        return int(match[1]) + self.behind if match else None

    def is_in(self, names: Collection[str]) -> bool:
        """Whether a folder with these entries is a checkpoint of this trainer's."""
        return self.inner.rstrip("/") in names if self.inner else METADATA in names

    def name_of(self, step: int) -> str:
        return self.template.format(step - self.behind)


MEGATRON = Convention(pattern=r"iter_(\d{7}|[1-9]\d{7,11})", template="iter_{:07}", last_file=TRAIN_STATE, tracked=True)
NEMO = Convention(
    pattern=r".*step=(\d{1,12}).*(?<!-unfinished)",
    template="step={}",
    behind=1,
    inner="weights/",
    unfinished="-unfinished",
)


class Condition(enum.Enum):
    SOUND = "complete"
    UNFINISHED = "unfinished"  # or written by a trainer that marks completion in another way
    DAMAGED = "damaged"


class Examination(NamedTuple):
    condition: Condition
    flaw: str  # empty if it is sound


class Item(NamedTuple):
    """A tensor or an object in a shard."""

    shard: str
    offset: int
    length: int
    xxh3: str  # empty if it was saved without a checksum


def steps_it_has(steps: Collection[int]) -> str:
    return f"The steps that it has are {', '.join(map(str, steps))}." if steps else "It holds no complete checkpoint."


def examine(
    convention: Convention, sizes: Mapping[str, int], read: Callable[[str], bytes], marked_unfinished: bool = False
) -> Examination:
    """An error from `read` is raised, and is not taken for damage."""
    if marked_unfinished or not sizes or (convention.last_file and convention.last_file not in sizes):
        return Examination(Condition.UNFINISHED, "it is not marked as complete")
    flaw = _flaw(convention, sizes, read) or _changed_file(sizes, read)
    return Examination(Condition.DAMAGED if flaw else Condition.SOUND, flaw)


def _flaw(convention: Convention, sizes: Mapping[str, int], read: Callable[[str], bytes]) -> str:
    index, description = convention.inner + METADATA, convention.inner + "metadata.json"
    needed = [index]
    if convention.inner + "common.pt" in sizes:
        needed.append(convention.inner + "common.pt")
    if convention.last_file and description in sizes:  # Megatron-Bridge writes this one after its trackers
        needed.append("run_config.yaml")
    for name in needed:
        if not sizes.get(name):
            return f"{name} is {'empty' if name in sizes else 'missing'}"
    # A torch file is a zip archive, whose index comes last.
    if convention.last_file and not zipfile.is_zipfile(io.BytesIO(read(convention.last_file))):
        return f"{convention.last_file} is cut short or garbled"
    try:
        if description in sizes:
            json.loads(read(description))
    except ValueError:
        return f"{description} is cut short or garbled"
    try:
        items = items_in(read(index)) if sizes[index] <= MAX_INDEX_BYTES else []
    except ValueError:
        return f"{index} is cut short or garbled"
    shards: dict[str, int] = {}
    for item in items:
        shards[item.shard] = max(shards.get(item.shard, 0), item.offset + item.length)
    for shard, length in sorted(shards.items()):
        name = convention.inner + shard
        if name not in sizes:
            return f"{name} is missing"
        if sizes[name] < length:
            return f"{name} has {sizes[name]:,} of its {length:,} bytes"
    return ""


def sums_of(names: Collection[str], read: Callable[[str], bytes]) -> bytes:
    """The content of SUMS_FILE, for a checkpoint with these files."""
    small = sorted(name for name in names if not name.endswith(SHARD) and SUMS_FILE not in name)
    return "".join(f"{hashlib.sha256(read(name)).hexdigest()}  {name}\n" for name in small).encode()


def _changed_file(sizes: Mapping[str, int], read: Callable[[str], bytes]) -> str:
    if SUMS_FILE not in sizes:
        return ""
    text = read(SUMS_FILE).decode(errors="replace")
    if not re.fullmatch(r"([0-9a-f]{64}  .+\n)+", text):
        return f"{SUMS_FILE} is cut short or garbled"
    for expected, name in re.findall(r"(.{64})  (.+)", text):
        if name not in sizes:
            return f"{name} is missing"
        if hashlib.sha256(read(name)).hexdigest() != expected:
            return f"{name} has changed since it was saved"
    return ""


def items_in(index: bytes) -> list[Item]:
    """Nothing that the pickle names is imported or run. Raises ValueError only if the data is not a pickle."""
    items: list[Item] = []

    class Inert:
        __slots__ = ()

        def __new__(cls, *_: object) -> "Inert":
            return object.__new__(cls)

        def __setstate__(self, state: Any) -> None:
            if isinstance(state, dict) and isinstance(state.get("relative_path"), str):
                place = state["relative_path"], int(state["offset"]), int(state["length"])
                items.append(Item(*place, str(state.get("xxh3", ""))))

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            return Inert

    try:
        Reader(io.BytesIO(index)).load()
    except Exception:  # damage, or a newer torch's format that `Inert` cannot stand in for
        for _ in pickletools.genops(index):
            pass
        return []
    return items
