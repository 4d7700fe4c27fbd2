"""Installing, watching, pausing and removing a release. Every command does these through `Driver`.

So each of them gets the same guarantees:

- An install never replaces a release, and never starts beside the pods or other objects of a removed one.
- A release's JobSets are one run: they are paused, resumed and waited for together. So are a programme's.
- A release of another chart is never removed.
- A wait goes on while the API server is away, since the run does not need it.
"""

import contextlib
import dataclasses
import functools
import shlex
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pilothouse.clients import helm, kube
from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ApiError, Unreachable
from pilothouse.clients.kube_kinds import Object, dig, label, name_of
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse.interrupts import stops_handled_by
from pilothouse.status.jobsets import is_failed, is_finished
from pilothouse.status.progress import Progress, read_progress
from pilothouse.status.snapshot import (
    JOBSET_NAME,
    OURS,
    PREBUILT,
    QUEUE,
    NoSuchRun,
    Snapshot,
    artifacts_of,
    is_name,
    lacks_prebuilt,
    read_chain,
    read_phase_names,
    read_run,
    read_snapshot,
    read_workload,
)
from pilothouse.status.state import State, state_of
from pilothouse.status.watching import Outage
from pilothouse_keeper import repairs
from pilothouse_keeper.objects import ALIVE, RELEASE, annotation, node_of
from pilothouse_keeper.runs import WatchedRun, is_active
from pilothouse_pod.records import chain
from pilothouse_pod.records.artifact_format import LAST_PAUSE
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import BESIDE_TRAINING

Notify = Callable[[str], None]  # shows one line of progress to the user

MAX_RELEASE_NAME = 53  # Helm's limit
_PHASES_WITH_NODES = ("starting", "stuck", "running", "restarting")
_SNAPSHOT_EVERY_S = 2.0
_COUNT_PODS_EVERY_S = 1.0
_TEMPORARY_GRACE_S = 10  # a temporary release has nothing to save
_TEMPORARY_STOP_S = 45.0
_OLD_OBJECTS_S = 300.0
_OF_A_PHASE = (kinds.JOBSET, kinds.COMPUTE_DOMAIN, kinds.CLAIM_TEMPLATE, kinds.SECRET, kinds.CONFIG_MAP)
_MAY_LINGER = (kinds.COMPUTE_DOMAIN, kinds.CLAIM_TEMPLATE, kinds.JOBSET, kinds.DEPLOYMENT, kinds.CONFIG_MAP)


@dataclass(frozen=True, kw_only=True)
class Release:
    name: str
    state: State | None  # None if its JobSet is gone, or was never made

    @property
    def holds_nodes(self) -> bool:
        return self.state is not None and self.state.phase in _PHASES_WITH_NODES


class Driver:
    """The releases of one namespace."""

    def __init__(self, target: Target, notify: Notify = lambda text: None) -> None:
        self.cluster = kube.connect(target)
        # Pinned, so that `kubectl config use-context` in another terminal cannot move half of the work.
        self.target = dataclasses.replace(target, context=self.cluster.context, namespace=self.cluster.namespace)
        self.notify = notify

    def exists(self, name: str) -> bool:
        """Whether Helm has a release of this name, of any chart."""
        return len(name) <= MAX_RELEASE_NAME and helm.exists(name, self.target)

    def values(self, name: str) -> dict[str, Any]:
        return users_values(helm.values_of(name, self.target))

    def phases_of(self, name: str) -> list[str]:
        """In order. Empty unless that is a programme's name."""
        return Outage(self.notify).retry(lambda: read_phase_names(self.cluster, name)) if is_name(name) else []

    def runs_of(self, name: str) -> list[str]:
        """The names of a programme's phases as runs, or else just that name."""
        return [f"{name}-{phase}" for phase in self.phases_of(name)] or [name]

    def locate(self, name: str) -> tuple[str, str]:
        """The programme and the phase that a name stands for. Both are empty for a single run."""
        if not is_name(name):
            return "", ""
        if self.phases_of(name):
            return name, ""
        settings = kube.unless_forbidden(lambda: self.cluster.get(kinds.CONFIG_MAP, f"{name}-run"), None)
        if settings:
            return label(settings, chain.PROGRAMME), label(settings, chain.PHASE)
        # An update that was cut short may have removed the phase's objects.
        splits = ((name[:at], name[at + 1 :]) for at, character in enumerate(name) if character == "-")
        return next(((programme, phase) for programme, phase in splits if phase in self.phases_of(programme)), ("", ""))

    def find(self, name: str) -> Release:
        """A release that Helm installed from our chart. Anything else is refused."""
        namespace = self.cluster.namespace
        if not is_name(name):
            raise NoSuchRun(name, namespace)
        has_objects, installed = self._has_our_objects(name), self.exists(name)
        if not has_objects and not installed:
            raise NoSuchRun(name, namespace)
        if not has_objects:
            raise self._not_ours(name)
        programme, phase = self.locate(name)
        if phase:
            raise InputError(
                f"{name} is a phase of the programme {programme}, and no release of its own; name {programme}. To drop "
                f"a phase that has not begun, take it out of the file and run `pilothouse update {programme} -f FILE`"
            )
        if not installed:
            optional = [kind for kind in (kinds.COMPUTE_DOMAIN, kinds.CLAIM_TEMPLATE) if self.cluster.version_of(kind)]
            plurals = sorted(kind.plural for kind in (kinds.CONFIG_MAP, kinds.SECRET, kinds.JOBSET, *optional))
            if programme or len(self.jobsets(name)) > 1:
                plurals += ["deployments", "serviceaccounts", "roles", "rolebindings"]  # its controller
            labels = _labels_of(name, chain.PROGRAMME if programme else RELEASE)
            command = f"kubectl delete {','.join(plurals)} -n {namespace} -l {labels}"
            raise InputError(
                f"{name} was not installed with Helm, so it has no release; change it where it is declared, such as "
                f"in Argo CD, or remove it with `{command}`"
            )
        runs = [Release(name=name, state=self.state(run)) for run in self.runs_of(name)]
        return max(runs, key=lambda run: (run.holds_nodes, bool(run.state and run.state.stage not in BESIDE_TRAINING)))

    def require_ours(self, name: str) -> None:
        """Refuses a release of another chart."""
        if self._is_another_charts(name):
            raise self._not_ours(name)

    def require_free(self, name: str) -> None:
        """Raises now what `install` would, for a caller with other work to do first."""
        helm.refuse_if_taken(name, self.target)
        self._require_no_old_pods(name)

    def install(self, request: Request) -> None:
        """Raises helm.NameInUse if the name is taken. After any other failure or an interrupt, nothing is left."""
        self._require_no_old_pods(request.name)
        self._wait_for_old_objects(request.name)
        helm.install(dataclasses.replace(request, namespace=self.cluster.namespace), self.target)

    @contextlib.contextmanager
    def temporary(self, request: Request) -> Iterator[None]:
        """Installs a release for the `with` block. However that ends, the release and its pods are gone afterwards."""
        self.require_free(request.name)
        ours = True
        try:
            self.install(request.with_set(f"terminationGracePeriodSeconds={_TEMPORARY_GRACE_S}"))
            yield
        except helm.NameInUse:  # someone took the name just now
            ours = False
            raise
        finally:
            if ours:
                with stops_handled_by(signal.SIG_IGN):  # a second Ctrl-C must not leave it running
                    self._remove_with_pods(request.name)

    def state(self, name: str) -> State | None:
        """None if there is no such JobSet."""
        try:
            return Outage(self.notify).retry(lambda: state_of(self.cluster, name))
        except NoSuchRun:
            return None

    def jobsets(self, name: str) -> list[Object]:
        """In the order of their stages. Empty if there is none."""
        try:
            return Outage(self.notify).retry(lambda: read_chain(self.cluster, name))
        except NoSuchRun:
            return []

    def progress(self, name: str) -> Progress:
        try:
            return read_progress(self.cluster, read_snapshot(self.cluster, name), running=False)
        except NoSuchRun:
            return Progress()

    def snapshots(self, name: str) -> Iterator[Snapshot]:
        """The run's objects every few seconds, without end. Raises NoSuchRun if it is deleted."""
        outage = Outage(self.notify)
        while True:
            snapshot = outage.retry(lambda: read_snapshot(self.cluster, name))
            yield snapshot
            time.sleep(_SNAPSHOT_EVERY_S + snapshot.stage.count / 200)

    def wait_for_pods(self, name: str, timeout_s: float) -> None:
        """Waits until they have stopped. They outlive a pause or a removal by their grace period, to save."""
        deadline, outage = time.monotonic() + timeout_s, Outage(self.notify)
        while True:
            try:
                pods = self._live_pods(name)
            except (ApiError, Unreachable) as error:
                if time.monotonic() >= deadline:
                    raise
                outage.wait(error)
                continue
            outage.over()
            if not pods:
                return
            if time.monotonic() >= deadline:
                raise PilothouseError(f"{name} still has {counted(len(pods), 'pod')} after {timeout_s:g} s")
            time.sleep(_COUNT_PODS_EVERY_S + len(pods) / 100)

    def has_pods(self, name: str) -> bool:
        return bool(self._live_pods(name))

    def is_paused(self, name: str) -> bool:
        """Whether any stage that is left would have to be resumed. The keeper resumes what it has paused itself."""
        holders = filter(None, map(self._pause_holder, self._left_to_run(name)))
        return any(_is_paused(each) and not annotation(each, repairs.REQUEUING) for each in holders)

    def set_paused(self, name: str, paused: bool) -> bool:
        """Returns False if there was nothing to change."""
        jobsets = self._left_to_run(name) if self.phases_of(name) else _still_to_run(read_chain(self.cluster, name))
        verb = "pause" if paused else "resume"
        if not jobsets:
            raise PilothouseError(f"{name} has ended, so there is nothing to {verb}; delete it and deploy it again")
        stranded = [] if paused else [jobset for jobset in jobsets if lacks_prebuilt(self.cluster, jobset)]
        for jobset in stranded:  # Kueue then makes it a Workload as usual
            self.cluster.patch(kinds.JOBSET, name_of(jobset), {"metadata": {"labels": {PREBUILT: None}}})
        holders = [self._pause_holder(jobset) for jobset in jobsets if jobset not in stranded]
        if not all(holders):
            raise PilothouseError(
                f"cannot {verb} {name}: Kueue has made no Workload for it; see `pilothouse status {name}`"
            )
        return self._set_all_paused(name, list(filter(None, holders)), paused) or bool(stranded)

    def _left_to_run(self, name: str) -> list[Object]:
        return [jobset for run in self.runs_of(name) for jobset in _still_to_run(self.jobsets(run))]

    def _pause_holder(self, jobset: Object) -> Object | None:
        """The object on which it is paused. Kueue owns `suspend` on a queued JobSet, and would undo a change to it."""
        return read_workload(self.cluster, jobset) if label(jobset, QUEUE) else jobset

    def _set_all_paused(self, name: str, holders: list[Object], paused: bool) -> bool:
        to_change = [each for each in holders if _is_paused(each) != paused or annotation(each, repairs.REQUEUING)]
        if not to_change:
            return False
        with self._recording_pause(name, paused):
            for holder in reversed(to_change):  # last first, so that a stage that ends just now starts no other
                self._set_one_paused(holder, paused)
        return True

    def _set_one_paused(self, holder: Object, paused: bool) -> None:
        name = name_of(holder)
        if holder["kind"] == "Workload":
            change = {"metadata": {"annotations": {repairs.REQUEUING: None}}, "spec": {"active": not paused}}
            self.cluster.patch(kinds.WORKLOAD, name, change)
        elif not annotation(holder, chain.CHAIN):
            self.cluster.patch(kinds.JOBSET, name, {"spec": {"suspend": paused}})
        elif paused:
            change = {"metadata": {"annotations": {chain.PAUSED: "true"}}, "spec": {"suspend": True}}
            self.cluster.patch(kinds.JOBSET, name, change)
        else:
            # Its gate may open at any moment. Once the mark is off, whoever sees it open unsuspends it.
            unmarked = self.cluster.patch(kinds.JOBSET, name, {"metadata": {"annotations": {chain.PAUSED: None}}})
            if not chain.is_gated(unmarked):
                self.cluster.patch(kinds.JOBSET, name, {"spec": {"suspend": False}})

    @contextlib.contextmanager
    def _recording_pause(self, name: str, paused: bool) -> Iterator[None]:
        """Tells the next attempt of the pause, unless something else had stopped the pods already."""
        pods = kube.unless_forbidden(lambda: self._live_pods(name), []) if paused else []
        yield
        running = [pod for pod in pods if dig(pod, "status", "phase") == "Running"]
        for run in {label(pod, RELEASE) or name for pod in running if "deletionTimestamp" not in pod["metadata"]}:
            with contextlib.suppress(PilothouseError):  # the run is paused all the same; older releases lack the object
                self.cluster.patch(kinds.CONFIG_MAP, f"{run}-pause", {"data": {LAST_PAUSE: f"{time.time():.3f}"}})

    def stop(self, release: Release, timeout_s: float) -> bool:
        """Pauses the run, and waits while its pods save and stop. Returns whether it was this call that paused it."""
        name = release.name
        holders = map(self._pause_holder, self._left_to_run(name))
        paused = self._set_all_paused(name, list(filter(None, holders)), True)
        if release.holds_nodes:
            self.notify(f"Stopping {name}, and waiting while it saves.")
        try:
            self.wait_for_pods(name, timeout_s)
        except (PilothouseError, KeyboardInterrupt) as error:
            raise PilothouseError(
                f"{str(error) or 'interrupted'}. It is paused, and nothing is removed; "
                f"run this command again, or `pilothouse resume {name}`"
            ) from error
        return paused

    def must_stop_before_removal(self, name: str) -> bool:
        """Removing a ComputeDomain ends NVLink between nodes at once, and the run's last save needs NVLink."""
        first = self.runs_of(name)[0]
        run = read_run(self.cluster, first)
        if not (run and run.checkpoint.folder and self.cluster.version_of(kinds.COMPUTE_DOMAIN)):
            return False
        return bool(self.cluster.items(kinds.COMPUTE_DOMAIN, labels=_labels_of(first)))

    def remove(self, name: str, *, artifacts: str | None = None) -> None:
        """Removes the release, if there is one. Its artifacts and checkpoints stay: the chart owns no storage.

        With `artifacts`, it removes only the run that writes there, and silently leaves any other of this name.
        """
        if artifacts is None:
            self.require_ours(name)
        elif self._is_another_run(name, artifacts):
            return
        helm.uninstall(name, self.target)

    def remove_phase(self, programme: str, phase: str) -> None:
        """Deletes what the next `helm upgrade` must make anew. Its pods must have stopped."""
        labels = f"{_labels_of(programme, chain.PROGRAMME)},{chain.PHASE}={phase}"
        for kind in filter(self.cluster.version_of, _OF_A_PHASE):
            for each in self.cluster.items(kind, labels=labels):
                self.cluster.delete(kind, name_of(each))
        self._wait_for_old_objects(f"{programme}-{phase}")

    def undo_command(self, name: str) -> str:
        return shlex.join(["pilothouse", "update", name, "--undo", *self.target.flags])

    def _has_our_objects(self, name: str) -> bool:
        return any(self.cluster.items(kind, labels=_labels_of(name)) for kind in (kinds.JOBSET, kinds.CONFIG_MAP))

    def _is_another_charts(self, name: str) -> bool:
        """One of ours lacks its objects only while it is half installed or half removed, and is not "deployed" then."""
        deployed = f"owner=helm,name={name},status=deployed"  # the labels of Helm's own record
        return not self._has_our_objects(name) and bool(self.cluster.items(kinds.SECRET, labels=deployed))

    def _is_another_run(self, name: str, artifacts: str) -> bool:
        jobset = self.cluster.get(kinds.JOBSET, name)
        return artifacts_of(jobset) != artifacts if jobset else self._is_another_charts(name)

    def _not_ours(self, name: str) -> InputError:
        command = f"helm uninstall {name} -n {self.cluster.namespace}"
        return InputError(f"the release {name} has no Pilothouse objects; if you do mean to remove it, run `{command}`")

    def _live_pods(self, name: str) -> list[Object]:
        """Of every stage, also when their JobSets are gone. The controller's pod is not one of them."""
        of_stages = (f"{key}={name},{JOBSET_NAME},{JOBSET_NAME}!={name}" for key in (RELEASE, chain.PROGRAMME))
        selectors = (f"{JOBSET_NAME}={name}", *of_stages)
        return [pod for labels in selectors for pod in self.cluster.items(kinds.POD, labels=labels, fields=ALIVE)]

    def _wait_for_old_objects(self, name: str) -> None:
        """Helm would adopt one that a finalizer still holds, as NVIDIA's does a ComputeDomain, and then lose it."""
        deadline, outage = time.monotonic() + _OLD_OBJECTS_S, Outage(self.notify)
        for kind in _MAY_LINGER:
            read = functools.partial(self._being_deleted, kind, name)
            dying = outage.retry(read)
            if dying:
                self.notify(f"Waiting until the {kind.plural} of the earlier {name} are gone.")
            while dying:
                if time.monotonic() >= deadline:
                    finalizers = ", ".join(dying[0]["metadata"].get("finalizers", []))
                    raise PilothouseError(
                        f"{kind.plural}/{name_of(dying[0])} of an earlier {name} is still being deleted, held by "
                        f"{finalizers}; try again when it is gone"
                    )
                time.sleep(_COUNT_PODS_EVERY_S)
                dying = outage.retry(read)

    def _being_deleted(self, kind: kinds.Kind, name: str) -> list[Object]:
        selectors = (_labels_of(name), _labels_of(name, chain.PROGRAMME))
        found = kube.unless_forbidden(
            lambda: [x for each in selectors for x in self.cluster.items(kind, labels=each)], []
        )
        return [each for each in found if "deletionTimestamp" in each["metadata"]]

    def _require_no_old_pods(self, name: str) -> None:
        pods = kube.unless_forbidden(lambda: self._live_pods(name), [])
        if pods and not self.exists(name):
            raise PilothouseError(
                f"an earlier {name} has {counted(len(pods), 'pod')} still stopping, which may be saving to the folders "
                "that this run would use; try again in a few minutes"
            )

    def _remove_with_pods(self, name: str) -> None:
        """Only warns if that fails, so as not to hide the error that ended the work."""
        self.notify(f"removing {name}")
        try:
            self.remove(name)
            with contextlib.suppress(PilothouseError):
                self.wait_for_pods(name, _TEMPORARY_STOP_S)
            for pod in self._live_pods(name):
                self._force_delete(pod, name)
        except PilothouseError as error:
            self.notify(f"warning: {name} or its pods may be left ({error}); `pilothouse delete {name}` removes it")

    def _force_delete(self, pod: Object, name: str) -> None:
        """A pod on a dead node never ends by itself."""
        node = {"metadata": {"name": node_of(pod)}}
        run = WatchedRun(namespace=self.cluster.namespace, name=name, uid="")
        for write in repairs.free(pod, node, run, f"Node {name_of(node)} has not ended it.", time.time()).writes:
            try:
                self.cluster.send(write)
            except ApiError as error:
                if error.status != 404:
                    raise


def _still_to_run(jobsets: list[Object]) -> list[Object]:
    """After a failed stage, the later ones never start."""
    return [] if any(map(is_failed, jobsets)) else [jobset for jobset in jobsets if not is_finished(jobset)]


def _is_paused(holder: Object) -> bool:
    if holder["kind"] == "Workload":
        return not is_active(holder)
    if chain.is_gated(holder):  # and so suspended in any case
        return bool(annotation(holder, chain.PAUSED))
    return bool(dig(holder, "spec", "suspend"))


def as_asked_for(request: Request) -> Request:
    """So that its pods go on from checkpoints that were made with other values."""
    return request.with_values({"training.checkpoint.changeId": f"u{uuid.uuid4().hex[:8]}"})


def users_values(values: dict[str, Any]) -> dict[str, Any]:
    """Without those that a command added for that one release."""
    values.pop("known", None)
    values.pop("prebuiltWorkload", None)
    values.pop("ofPhases", None)
    training = values.get("training") or {}
    if (training.get("checkpoint") or {}).pop("changeId", None) and not training["checkpoint"]:
        del training["checkpoint"]
        if not training:
            del values["training"]
    return values


def _labels_of(name: str, key: str = RELEASE) -> str:
    return f"{OURS},{key}={name}"
