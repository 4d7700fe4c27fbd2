"""What we store on a node: one taint, two annotations, and a label during a probe. The keeper has no other memory."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, TypeVar

from pilothouse_keeper.evidence import CRITICAL_XID, MAINTENANCE, NodeFailure
from pilothouse_keeper.objects import Object, annotation, dig, offered_gpus

TAINT = {"key": "pilothouse/quarantined", "effect": "NoSchedule"}
QUARANTINE = "pilothouse/quarantine"
FAILURES = "pilothouse/failures"
PROBE = "pilothouse/probe"  # the label that brings the probe's pod to a node. Its value is the number of GPUs
KEEPER = "keeper"
BY_HAND = "by_hand"  # the cause of a quarantine that only a person ends
_FAILURES_KEPT = 5
T = TypeVar("T", "Quarantine", NodeFailure)


@dataclass(frozen=True, kw_only=True)
class Quarantine:
    """It stays on a node that is released, so that the evidence from before does not count again."""

    cause: str
    reason: str
    by: str  # KEEPER, or the command that did it
    namespace: str = ""  # of the run; the first release stored none
    run: str = ""  # the JobSet's UID
    attempt: int = 0  # of the failure, and its pod's index
    index: int = -1
    at: float  # Unix time, of the release once there has been one
    # The way back into use.
    boot_id: str = ""  # the node's, when it last failed
    repaired: bool = False  # Google has worked on its host since then
    probing_since: float = 0.0
    probe_result: str = ""  # why the last probe did not release it
    passed: bool = False  # a probe has released it
    relapsed: bool = False  # it failed soon after that, so another reboot is not enough

    def is_about(self, namespace: str, uid: str) -> bool:
        """Whether that run's failure was the evidence."""
        return self.run == uid and self.namespace in ("", namespace)

    @property
    def lapses(self) -> bool:
        """Whether it ends by itself once GKE no longer marks the node."""
        return self.cause in (MAINTENANCE, CRITICAL_XID)


def is_quarantined(node: Object) -> bool:
    return any(taint["key"] == TAINT["key"] for taint in dig(node, "spec", "taints", default=[]))


def quarantine_of(node: Object) -> Quarantine | None:
    return _load(Quarantine, _parsed(node, QUARANTINE))


def failures_of(node: Object) -> list[NodeFailure]:
    stored = _parsed(node, FAILURES)
    if not isinstance(stored, list):
        return []
    loaded = [_load(NodeFailure, data) for data in stored]
    return [failure for failure in loaded if failure]


def with_quarantine(node: Object, record: Quarantine | None, *, tainted: bool) -> Object:
    """A merge patch. It replaces the list of taints, and so holds only for the version of the node that was read."""
    taints = [taint for taint in dig(node, "spec", "taints", default=[]) if taint["key"] != TAINT["key"]]
    if tainted:
        taints.append(TAINT)
    text = json.dumps(dataclasses.asdict(record)) if record else None
    patch: Object = _patch(node, QUARANTINE, text) | {"spec": {"taints": taints}}
    probing = tainted and record and record.probing_since
    patch["metadata"]["labels"] = {PROBE: str(offered_gpus(node)) if probing else None}
    return patch


def would_store(node: Object, failure: NodeFailure) -> bool:
    stored = failures_of(node)
    has_room = len(stored) < _FAILURES_KEPT or failure.at > sorted(seen.at for seen in stored)[-_FAILURES_KEPT]
    return has_room and all(seen.pod != failure.pod for seen in stored)


def with_failure(node: Object, failure: NodeFailure) -> Object:
    kept = sorted([*failures_of(node), failure], key=lambda seen: seen.at)[-_FAILURES_KEPT:]
    return _patch(node, FAILURES, json.dumps(list(map(dataclasses.asdict, kept))))


def _patch(node: Object, key: str, text: str | None) -> Object:
    return {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"], "annotations": {key: text}}}


def _parsed(node: Object, key: str) -> Any:
    text = annotation(node, key)
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError):
        return None


def _load(kind: type[T], data: Any) -> T | None:
    """None if someone's edit has damaged it. Fields that a later release has added are ignored."""
    if not isinstance(data, dict):
        return None
    try:
        types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(kind)}
        record = kind(**{name: types[name](data[name]) for name in types if name in data})
        return record if 0 <= record.at < 1e11 else None
    except (TypeError, ValueError, OverflowError):
        return None
