"""The values that a run's pods go by. They are not those that Helm has, if the pods have refused a change in place."""

import base64
import dataclasses
import gzip
import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import Object, dig, label
from pilothouse.errors import InputError
from pilothouse.releases.driver import Driver, users_values
from pilothouse.status.changes import read_accepted, read_answer
from pilothouse.status.checkpoints import newest_save
from pilothouse.status.findings import clause
from pilothouse.status.snapshot import NoSuchRun, read_run, read_snapshot
from pilothouse.text import printable
from pilothouse.values.rendering import Rendered
from pilothouse_pod.checkpoints import continuity
from pilothouse_pod.records.log_lines import CHANGE_REFUSED
from pilothouse_pod.spec.run import Run


@dataclass(frozen=True, kw_only=True)
class InForce:
    values: dict[str, Any]
    run: Run | None
    refusal: str = ""  # why the pods refuse the values that Helm has, or will when they start
    is_known: bool = True  # if not, `values` and `run` are the refused ones

    @property
    def warnings(self) -> tuple[str, ...]:
        if not (self.refusal and self.is_known):
            return ()
        return (f"this starts from the values that run, and drops those that the pods refuse: {self._why}",)

    def require_known(self, name: str) -> None:
        """For a replacement, whose pods have no earlier values to keep."""
        if not self.is_known:
            raise InputError(
                f"{name} was not changed: its pods have refused the values that Helm has ({self._why}), and a new "
                "release would start with them. First set those back, and nothing else, with `pilothouse update` or "
                "`helm upgrade`; if the run has ended, delete it and deploy the values.yaml of its artifact folder"
            )

    @property
    def _why(self) -> str:
        return printable(clause(self.refusal))


def read(driver: Driver, name: str) -> InForce:
    """By pod 0's record in the checkpoint folder. Failing that, by Helm's history and pod 0's log."""
    cluster = driver.cluster
    helms = InForce(values=driver.values(name), run=read_run(cluster, name))
    asked = helms.run
    if not (asked and asked.revision):
        return helms
    accepted = read_accepted(cluster, asked)
    if accepted and accepted.revision == asked.revision:
        return helms
    history = read_history(cluster, name)
    if accepted:
        earlier = next((_of(each) for each in reversed(history) if accepted.revision in each["manifest"]), None)
        refusal = accepted.refusal if accepted.refused == asked.revision else ""
        if not refusal and earlier and earlier.run:
            refusal = _foreseen(earlier.run, asked, newest_save(asked))
    else:
        earlier, refusal = _replayed(history)
        if not refusal:
            earlier, refusal = None, _logged_refusal(cluster, name)
    if not refusal:
        return helms
    return dataclasses.replace(earlier or helms, refusal=refusal, is_known=bool(earlier))


def read_history(cluster: Cluster, name: str) -> list[Object]:
    """Helm's records of the revisions that it has applied, oldest first. It keeps ten."""
    secrets = cluster.items(kinds.SECRET, labels=f"owner=helm,name={name},status in (deployed,superseded)")
    secrets.sort(key=lambda each: int(label(each, "version")))
    return [
        json.loads(gzip.decompress(base64.b64decode(base64.b64decode(each["data"]["release"])))) for each in secrets
    ]


def _of(record: Object) -> InForce:
    return InForce(values=users_values(record.get("config") or {}), run=Rendered(record["manifest"]).run)


def _replayed(history: list[Object]) -> tuple[InForce | None, str]:
    """Judges each `helm upgrade` since the last of our own changes, which was checked. Returns the last refusal too."""
    ids = [str(dig(each, "config", "training", "checkpoint", "changeId", default="")) for each in history]
    pairs = enumerate(itertools.pairwise(ids), 1)
    first = max((at for at, (was, now) in pairs if was != now and re.fullmatch("u[0-9a-f]{8}", now)), default=0)
    if len(history) - first < 2:
        return None, ""
    current, refusal = _of(history[first]), ""
    for asked in map(_of, history[first + 1 :]):
        assert current.run and asked.run
        # A run that had refusals never began, so that any change is its correction.
        refusal = "" if current.run.refusals else _foreseen(current.run, asked.run, None)
        current = current if refusal else asked
    return current, refusal


def _foreseen(old: Run, new: Run, reached: int | None) -> str:
    """What pod 0 will say to a change that it has not seen yet, as far as the values show."""
    reached = new.checkpoint.step if continuity.is_rollback(old, new) else reached
    return ". Also, ".join(new.refusals or continuity.obstacles_in_place(old, new, reached))


def _logged_refusal(cluster: Cluster, name: str) -> str:
    try:
        answer = read_answer(cluster, read_snapshot(cluster, name))
    except NoSuchRun:
        return ""
    return answer.text if answer and answer.kind == CHANGE_REFUSED else ""
