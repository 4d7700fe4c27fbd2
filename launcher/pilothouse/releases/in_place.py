"""Changing a run by `helm upgrade`, under the same admission, and hearing whether its pods take the change."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from pilothouse.clients import helm
from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ApiError, Cluster, Unreachable, unless_forbidden
from pilothouse.clients.kube_kinds import Object, dig, name_of
from pilothouse.clients.request import Request
from pilothouse.errors import InputError, PilothouseError
from pilothouse.releases.driver import Driver, Release
from pilothouse.status.changes import read_accepted
from pilothouse.status.jobsets import is_finished
from pilothouse.status.pods import main_container
from pilothouse.status.snapshot import INDEX, JOBSET_NAME, newest, read_jobset, read_run
from pilothouse.status.watching import Outage
from pilothouse.text import printable
from pilothouse_keeper.objects import has_ended
from pilothouse_pod.records.log_lines import CHANGE, CHANGE_REFUSED, Incident, incidents_in

_NUDGED_AT = "pilothouse/nudged-at"
_ANSWER_S = 180.0  # a kubelet refreshes a pod's mounts within about 90 s
_RESTART_S = 180.0  # for the next pod 0 to start, and look at its inputs
_POLL_S = 1.0
_NUDGE_EVERY_S = 10.0  # the kubelet's own copy of the ConfigMap may lag behind the first nudge


def apply(driver: Driver, release: Release, new: Request, timeout_s: float, once_stopped: Callable[[], object]) -> None:
    """If the pods refuse it, or `once_stopped` raises InputError, Helm has the old values again and the run goes on."""
    name = release.name
    is_paused = driver.is_paused(name)
    answer = Answer(driver, name, timeout_s, once_stopped)
    stored = helm.values_of(name, driver.target)
    try:
        helm.upgrade(new, driver.target)
        answer.wait()
    except helm.NeedsReplace as error:
        raise PilothouseError(f"{name} has just ended or been replaced, and was not changed; try again") from error
    except (InputError, helm.HelmError) as error:
        _put_back(driver, name, stored, error)
        answer.nudge()
        raise type(error)(f"{name} was not changed: {error}") from error
    if is_paused:
        driver.set_paused(name, False)


class Answer:
    """What a run's pods make of an upgrade. Make it before that, and `wait` afterwards."""

    def __init__(self, driver: Driver, name: str, timeout_s: float, once_stopped: Callable[[], object]) -> None:
        self._driver, self._name, self._timeout_s, self._once_stopped = driver, name, timeout_s, once_stopped
        if driver.is_paused(name):
            driver.wait_for_pods(name, timeout_s)
        self._leader = _Leader.of(driver.cluster, name)
        if not self._leader:  # whichever pods start next read the new values
            once_stopped()
        self._revision = _revision(driver.cluster, name)

    def wait(self) -> None:
        """Raises InputError if they refuse it."""
        driver, leader = self._driver, self._leader
        if not leader or _revision(driver.cluster, self._name) == self._revision:
            return
        if _wait_until_taken(driver, leader, self._timeout_s):
            self._once_stopped()
            _wait_until_checked(driver, self._name, self._timeout_s)

    def nudge(self) -> None:
        if self._leader:
            self._leader.nudge()


def _revision(cluster: Cluster, name: str) -> str:
    run = read_run(cluster, name)
    return run.revision if run else ""


def _put_back(driver: Driver, name: str, values: dict[str, Any], why: PilothouseError) -> None:
    """Not by `helm rollback`, which would gate a chain's JobSets again."""
    try:
        helm.upgrade(Request(name=name).with_values(values), driver.target)
    except PilothouseError as error:
        raise PilothouseError(
            f"{why}. Helm could not be given the old values again ({error!s:.500}); "
            f"`{driver.undo_command(name)}` puts them back"
        ) from error


class _Leader:
    """Pod 0 of the training, which decides on a change."""

    def __init__(self, cluster: Cluster, run: str, pod: Object) -> None:
        self._cluster, self._pod, self.run = cluster, pod, run
        self._restarts = dig(read_jobset(cluster, run), "status", "restarts", default=0)
        self._read_until = ""  # the kubelet's time of the last line read
        self._new_lines(tail=1)  # what it has said so far is about earlier changes

    @classmethod
    def of(cls, cluster: Cluster, run: str) -> "_Leader | None":
        labels = f"{JOBSET_NAME}={run},{INDEX}=0"
        pod = newest(
            unless_forbidden(lambda: cluster.items(kinds.POD, labels=labels, fields="status.phase=Running"), [])
        )
        return cls(cluster, run, pod) if pod else None

    def nudge(self) -> bool:
        """Any change to a pod makes the kubelet refresh its mounts at once."""
        change = {"metadata": {"annotations": {_NUDGED_AT: f"{time.time():.3f}"}}}
        try:
            self._cluster.patch(kinds.POD, name_of(self._pod), change)
        except (ApiError, Unreachable):
            return False
        return True

    def answer(self) -> Incident | None:
        found = [each for each in incidents_in(b"\n".join(self._new_lines())) if each.kind in (CHANGE, CHANGE_REFUSED)]
        return found[-1] if found else None

    def has_stopped(self) -> bool:
        now = self._cluster.get(kinds.POD, name_of(self._pod))
        return not now or has_ended(now)

    def was_the_last(self) -> bool:
        """Once it has stopped: whether the training ended with it."""
        if dig(self._cluster.get(kinds.POD, name_of(self._pod)), "status", "phase") == "Succeeded":
            return True
        jobset = read_jobset(self._cluster, self.run)
        return is_finished(jobset) and dig(jobset, "status", "restarts", default=0) == self._restarts

    def _new_lines(self, tail: int | None = None) -> list[bytes]:
        lines = []
        with contextlib.suppress(ApiError, Unreachable):  # its end still shows that it took the change
            pod = self._pod
            for line in self._cluster.log(name_of(pod), main_container(pod), tail=tail, since=self._read_until):
                at = line.partition(b" ")[0].decode(errors="replace")
                if at[:1].isdigit() and at > self._read_until:
                    lines.append((at, line))
        self._read_until = max((at for at, _ in lines), default=self._read_until)
        return [line for _, line in lines]


def _wait_until_checked(driver: Driver, name: str, timeout_s: float) -> None:
    """Raises InputError if the next pod 0 goes back to the old values. Only the checkpoint folder shows a pass."""
    outage, deadline = Outage(driver.notify), time.monotonic() + min(timeout_s, _RESTART_S)
    run, is_first = outage.retry(lambda: read_run(driver.cluster, name)), True
    while run and (accepted := outage.retry(lambda: read_accepted(driver.cluster, run))):
        if accepted.revision == run.revision:
            return
        if accepted.refused == run.revision:
            raise InputError(printable(f"it went back to its old values after the restart: {accepted.refusal}"))
        if time.monotonic() >= deadline:
            driver.notify(
                f"warning: {name} has yet to check its new values; `pilothouse status {name}` says if they fail"
            )
            return
        if is_first:
            is_first = False
            driver.notify(f"Waiting for {name} to check its new values.")
        time.sleep(_POLL_S)


def _wait_until_taken(driver: Driver, leader: _Leader, timeout_s: float) -> bool:
    """Returns whether pod 0 has saved and stopped, and raises InputError if it will not take the change."""
    name, outage = leader.run, Outage(driver.notify)
    began = nudged = time.monotonic()
    delay = "" if leader.nudge() else ", which takes up to 90 s without the right to patch pods"
    driver.notify(f"Waiting for {name} to see the change{delay}. If you interrupt, it still takes it.")
    is_saving = False
    while True:
        has_stopped, answer = outage.retry(leader.has_stopped), leader.answer()
        if answer and answer.kind == CHANGE_REFUSED:
            raise InputError(printable(f"its pods refused the change, and {answer.text}"))
        if answer and not is_saving:
            is_saving = True
            driver.notify(f"Restarting {name}, and waiting while it saves.")
        if has_stopped:
            if outage.retry(leader.was_the_last):
                raise InputError("its training ended before it took the change; run this command again")
            return True
        now = time.monotonic()
        if is_saving and now - began >= timeout_s:
            raise PilothouseError(f"{name} is still saving after {timeout_s:g} s; it will then restart with the change")
        if not is_saving and now - began >= min(timeout_s, _ANSWER_S):
            driver.notify(
                f"warning: {name} has not answered, as when it is still starting or runs with these values already; "
                f"`pilothouse logs {name}` shows when it takes the change"
            )
            return False
        if not is_saving and now - nudged >= _NUDGE_EVERY_S:
            nudged = now
            leader.nudge()
        time.sleep(_POLL_S)
