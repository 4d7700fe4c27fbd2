"""How a pod ended: its termination message, which is also the end of its log. This is stored data.

    Failed (gpu_fault): A GPU failed.
    Where: pod x-workload-0-3-k8s2p, node gke-a4x-7, rank 14
    Alike: gke-a4x-9
    Evidence: NVRM: Xid (PCI:0009:01:00): 79, GPU has fallen off the bus.
    Advice: Take the node out.
    Codes: {"outcome": "failed", "cause": "gpu_fault", "kind": "fault", "will_restart": true, ...}

Programs decide by the last line alone, and only show the others, so the sentences may be reworded freely. The labels
and their order must stay: the first release wrote no `Codes` line, and its keeper still reads the first four lines.

The keeper's chart carries this module, so it may import only the standard library.
"""

import dataclasses
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

SUCCEEDED, FAILED, INTERRUPTED = "succeeded", "failed", "interrupted"
# The kubelet keeps 4 KiB of one container's message, and shares 12 KiB evenly among a pod's containers. This fits a pod
# of six. With more, the codes of a long message may be cut off, and `parse` reads it as it does the first release's.
MAX_BYTES = 2048

_CODES_LABEL = "Codes"
_CODE_TYPES: dict[str, type] = {
    "outcome": str,
    "cause": str,
    "kind": str,
    "will_restart": bool,
    "pod": str,
    "node": str,
    "rank": int,
    "alike": list,
    "at": float,
}
_TEXT_LABELS = {"evidence": "Evidence", "advice": "Advice", "artifacts_error": "The artifacts are incomplete"}
_TEXT_FIELDS = ("summary", *_TEXT_LABELS)
_SHORTEST_CUT = 40  # characters
_FAR_FUTURE = 1e11  # Unix time
_SENTENCES = {SUCCEEDED: "Succeeded.", INTERRUPTED: "Interrupted: a pod was told to stop."}
_FIRST_LINE = re.compile(r"Failed \((\w+)\): (.*)")
_WHERE = re.compile(r"pod (\S*), node ([^\s,]*)(?:, rank (\d{1,7}))?")


@dataclass(frozen=True, kw_only=True)
class Termination:
    """All pods of an attempt report the same failure, so `pod` and `node` may not be the writer's own."""

    outcome: str
    cause: str = ""  # such as "gpu_out_of_memory"
    kind: str = ""  # one of artifact_format.KINDS; empty in a message without codes
    will_restart: bool | None = None  # None: the pod cannot tell
    pod: str = ""  # where the failure began
    node: str = ""
    rank: int | None = None
    alike: tuple[str, ...] = ()  # a few other nodes that failed for the same cause
    at: float = 0.0  # Unix time of the failure

    # For people.
    summary: str = ""
    evidence: str = ""
    advice: str = ""
    artifacts_error: str = ""

    @property
    def where(self) -> str:
        rank = "" if self.rank is None else f", rank {self.rank}"
        return f"pod {self.pod}, node {self.node}{rank}"

    def sentences(self) -> str:
        """The part for people."""
        if self.outcome == FAILED:
            lines = [f"Failed ({self.cause}): {self.summary}", f"Where: {self.where}"]
        else:
            lines = [_SENTENCES.get(self.outcome, self.outcome)]
        if self.alike:
            lines.append(f"Alike: {', '.join(self.alike)}")
        for name, label in _TEXT_LABELS.items():
            if getattr(self, name):
                lines.append(f"{label}: {getattr(self, name)}")
        # A line break in a user's text must not start a line of ours.
        return "\n".join(" ".join(line.splitlines()) for line in lines)

    def text(self) -> str:
        codes = {name: getattr(self, name) for name in _CODE_TYPES if getattr(self, name) not in ("", (), None)}
        if self.at:
            codes["at"] = round(float(self.at), 3)
        else:
            del codes["at"]
        return f"{self.sentences()}\n{_CODES_LABEL}: {json.dumps(codes)}"

    def encode(self, mask: Callable[[str], str]) -> bytes:
        """For the termination log. Secrets are masked before the longest texts are cut, so no part of one is left."""
        masked: dict[str, Any] = {name: mask(getattr(self, name)) for name in (*_TEXT_FIELDS, "pod", "node")}
        message = dataclasses.replace(self, alike=tuple(map(mask, self.alike)), **masked)
        while True:
            data = message.text().encode(errors="replace")
            longest = max(_TEXT_FIELDS, key=lambda name: len(getattr(message, name)))
            text = getattr(message, longest)
            if len(data) <= MAX_BYTES or len(text) <= _SHORTEST_CUT:
                return data
            message = dataclasses.replace(message, **{longest: text[: len(text) * 9 // 10] + "..."})


def parse(text: str) -> Termination | None:
    """None for text that no supervisor wrote, such as the end of a log, which the kubelet stores in its place."""
    first, *others = text.strip().split("\n")
    labelled: dict[str, str] = {}
    for line in others:
        label, _, value = line.partition(": ")
        labelled.setdefault(label, value)
    codes = _read_codes(labelled.get(_CODES_LABEL, "")) or _codes_from_sentences(first, labelled)
    if not codes:
        return None
    heading = _FIRST_LINE.match(first)
    texts: dict[str, Any] = {name: labelled.get(label, "") for name, label in _TEXT_LABELS.items()}
    if codes["outcome"] == FAILED:
        texts["summary"] = heading[2] if heading else first
    return Termination(**codes, **texts)


def _read_codes(line: str) -> dict[str, Any] | None:
    """None if the line is missing, cut off or damaged. Fields that a later release has added are ignored."""
    try:
        given = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(given, dict):
        return None
    codes = {name: value for name, value in given.items() if name in _CODE_TYPES}
    if "outcome" not in codes or any(type(value) is not _CODE_TYPES[name] for name, value in codes.items()):
        return None
    if not 0 <= codes.get("at", 0) < _FAR_FUTURE:
        return None
    return codes | {"alike": tuple(map(str, codes.get("alike", ())))}


def _codes_from_sentences(first: str, labelled: dict[str, str]) -> dict[str, Any] | None:
    """What can be told from a message as the first release wrote it."""
    heading = _FIRST_LINE.match(first)
    if not heading:
        outcome = {"Succeeded.": SUCCEEDED, "Interrupted: a pod was told to stop.": INTERRUPTED}.get(first)
        return {"outcome": outcome} if outcome else None
    codes: dict[str, Any] = {"outcome": FAILED, "cause": heading[1]}
    where = _WHERE.match(labelled.get("Where", ""))
    if where:
        codes |= {"pod": where[1], "node": where[2], "rank": int(where[3]) if where[3] else None}
    if labelled.get("Alike"):
        codes["alike"] = tuple(labelled["Alike"].split(", "))
    return codes
