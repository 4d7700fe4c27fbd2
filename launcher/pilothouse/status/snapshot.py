"""Reading a run's objects, in a number of requests that does not depend on its size."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import Cluster, Forbidden, NotServed, Unreachable, connect, unless_forbidden
from pilothouse.clients.kube_kinds import Kind, Object, condition, dig, label, name_of
from pilothouse.clients.request import Target
from pilothouse.clients.storage import is_bucket
from pilothouse.errors import InputError, PilothouseError
from pilothouse.status import jobsets, phases
from pilothouse.status.jobsets import is_finished as is_finished
from pilothouse.values.rendering import run_of
from pilothouse.values.requirements import PodSet
from pilothouse_keeper.objects import ATTEMPT as ATTEMPT
from pilothouse_keeper.objects import INDEX as INDEX
from pilothouse_keeper.objects import JOB_UID as JOB_UID
from pilothouse_keeper.objects import JOBSET_NAME as JOBSET_NAME
from pilothouse_keeper.objects import JOBSET_UID, RELEASE, annotation
from pilothouse_keeper.objects import OURS as OURS
from pilothouse_keeper.objects import STAGE as STAGE
from pilothouse_pod.records.artifact_format import LAST_PAUSE
from pilothouse_pod.records.chain import AFTER, PROGRAMME, is_gated
from pilothouse_pod.records.chain import QUEUE as QUEUE
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.origin import known_after
from pilothouse_pod.spec.run import Run

PREBUILT = "kueue.x-k8s.io/prebuilt-workload-name"  # a JobSet's label
# Field selectors. Running pods are the bulk of a large run, and their Job has already counted them.
_PENDING_OR_FAILED = "status.phase!=Running,status.phase!=Succeeded"
_RUNNING = "status.phase=Running"
_CONTROLLERS = f"{OURS},app.kubernetes.io/component=controller"


class NoSuchRun(InputError):
    def __init__(self, name: str, namespace: str, stage_of: str = "") -> None:
        hint = f"that JobSet is a stage of the run {stage_of}" if stage_of else "`pilothouse list` shows the runs"
        super().__init__(f"there is no run {name!r} in namespace {namespace}; {hint}")


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """`workload`, `jobs` and `pods` are those of `jobset`, which is the current stage's."""

    jobset: Object
    earlier: tuple[Object, ...] = ()  # the chain's JobSets before it, which have completed
    later: tuple[Object, ...] = ()
    siblings: tuple[Object, ...] = ()  # the JobSets of all phases of its programme, at least while it waits for one
    workload: Object | None = None
    other_workloads: dict[str, Object] = field(default_factory=dict)  # by the name of an earlier or a later JobSet
    controllers: list[Object] = field(default_factory=list)  # the controller's pods, while it has a gate to open
    jobs: list[Object] = field(default_factory=list)
    pods: list[Object] = field(default_factory=list)  # at least the pending, failed or stuck, the first and `printer`
    events: list[Object] = field(default_factory=list)  # warnings
    queue_exists: bool | None = None  # None: not looked up
    lacks_prebuilt: bool = False  # see the function of this name
    run: Run | None = None
    changed_at: str = ""  # when its values last changed in place, by the API server's clock
    hidden: tuple[str, ...] = ()  # kinds that the user may not read

    @property
    def name(self) -> str:
        """The run's."""
        return jobsets.release_of(self.jobset)

    @property
    def release(self) -> str:
        """Helm's name for it, which for a phase is the programme's."""
        return label(self.jobset, PROGRAMME) or self.name

    @property
    def artifacts(self) -> str:
        return artifacts_of(self.jobset)

    @property
    def chain(self) -> list[Object]:
        return [*self.earlier, self.jobset, *self.later]

    @property
    def namespace(self) -> str:
        return str(self.jobset["metadata"]["namespace"])

    @property
    def stage(self) -> PodSet:
        return jobsets.current_stage(self.jobset)

    @property
    def stage_in_words(self) -> str:
        """Such as "stage data (2 of 4)"."""
        names, name = jobsets.chain_names(self.jobset), name_of(self.jobset)
        if len(names) == 1:
            names, name = [stage.name for stage in jobsets.stages_of(self.chain)], self.stage.name
        place = f" ({names.index(name) + 1} of {len(names)})" if name in names else ""
        return f"stage {self.stage.name}{place}"

    @property
    def printer(self) -> Object | None:
        """The pod of the current stage that prints the loss."""
        return self.pod_at(printer_index(self.run, self.stage.count))

    def pod_at(self, index: int) -> Object | None:
        wanted = (self.stage.name, str(index))
        return newest([pod for pod in self.pods if (label(pod, STAGE), label(pod, INDEX)) == wanted])

    def pods_in(self, phase: str) -> list[Object]:
        """Of every attempt."""
        return [pod for pod in self.pods if dig(pod, "status", "phase") == phase]

    def is_of(self, chain: list[Object]) -> bool:
        """False if the release has been replaced since that chain was read."""
        return not set(map(_uid, self.chain)).isdisjoint(map(_uid, chain))


@dataclass(frozen=True, kw_only=True)
class ProgrammeSnapshot:
    name: str
    chains: phases.Chains
    snapshots: dict[str, Snapshot]  # by phase. One whose JobSets are gone has none

    @property
    def current(self) -> Snapshot:
        return self.snapshots[phases.current_phase(self.chains)]

    @property
    def chain(self) -> list[Object]:
        return [jobset for chain in self.chains.values() for jobset in chain]

    def is_of(self, chain: list[Object]) -> bool:
        return any(snapshot.is_of(chain) for snapshot in self.snapshots.values())


def printer_index(run: Run | None, pods: int) -> int:
    """Megatron prints steps on its last rank, and Lightning on its first."""
    return 0 if run and engine_of(run).prints_on_first_pod else pods - 1


def newest(objects: list[Object]) -> Object | None:
    def order(document: Object) -> tuple[str, str]:
        return document["metadata"]["creationTimestamp"], label(document, ATTEMPT).zfill(9)

    return max(objects, key=order, default=None)


def belongs_to(jobset: Object, child: Object) -> bool:
    """False for what an earlier release of the same name has left behind."""
    return label(child, JOBSET_UID) in ("", jobset["metadata"]["uid"])


def artifacts_of(jobset: Object) -> str:
    return str(dig(jobset, "metadata", "annotations", "pilothouse/artifacts", default=""))


def is_name(text: str) -> bool:
    return bool(re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", text))


def read_jobset(cluster: Cluster, name: str) -> Object:
    """The JobSet with the release's name, which trains. Raises NoSuchRun."""
    jobset = _named_jobset(cluster, name)
    if not jobset:
        raise NoSuchRun(name, cluster.namespace)
    return jobset


def read_chain(cluster: Cluster, name: str) -> list[Object]:
    """The release's JobSets in order, without any that was deleted. Raises NoSuchRun if there is none."""
    named = _named_jobset(cluster, name)
    if named and jobsets.chain_names(named) == [name]:
        return [named]
    found = cluster.items(kinds.JOBSET, labels=f"{OURS},{RELEASE}={name}", paged=False)
    own = [jobset for jobset in found if jobsets.release_of(jobset) == name]
    if not own:
        raise NoSuchRun(name, cluster.namespace)
    return jobsets.in_order(own)


def _named_jobset(cluster: Cluster, name: str) -> Object | None:
    if not is_name(name):
        raise NoSuchRun(name, cluster.namespace)
    jobset = cluster.get(kinds.JOBSET, name)
    if jobset and jobsets.release_of(jobset) != name:
        raise NoSuchRun(name, cluster.namespace, stage_of=jobsets.release_of(jobset))
    return jobset


def read_phase_names(cluster: Cluster, name: str, namespace: str | None = None) -> list[str]:
    """In order. Empty if that is no programme, or the user may not read ConfigMaps."""
    listed = unless_forbidden(lambda: cluster.get(kinds.CONFIG_MAP, f"{name}-programme", namespace), None)
    return list(filter(None, dig(listed, "data", "phases", default="").split(",")))


def _read_siblings(cluster: Cluster, programme: str) -> list[Object]:
    return cluster.items(kinds.JOBSET, labels=f"{OURS},{PROGRAMME}={programme}", paged=False)


def read_phase_chains(cluster: Cluster, name: str) -> phases.Chains:
    """Empty if that is no programme."""
    siblings = unless_forbidden(lambda: _read_siblings(cluster, name), []) if is_name(name) else []
    chains = phases.chains_of(siblings, read_phase_names(cluster, name)) if siblings else {}
    return chains if any(chains.values()) else {}


def current_run(cluster: Cluster, name: str) -> str:
    """The name of a programme's current phase as a run. Any other name is returned as it is."""
    chains = read_phase_chains(cluster, name)
    return f"{name}-{phases.current_phase(chains)}" if chains else name


def _uid(document: Object) -> str:
    return str(document["metadata"]["uid"])


def read_run(cluster: Cluster, name: str) -> Run | None:
    """None for a JobSet that is not ours. A phase's steps count on from where its parent's values end."""
    return _read_run_and_change(cluster, name, {})[0]


_ReadRuns = dict[str, tuple[Run | None, str]]  # by name: those that have been read, and when each changed


def _read_run_and_change(cluster: Cluster, name: str, read: _ReadRuns) -> tuple[Run | None, str]:
    if name not in read:
        read[name] = None, ""
        with contextlib.suppress(Forbidden, KeyError, ValueError):
            if config_map := cluster.get(kinds.CONFIG_MAP, f"{name}-run"):
                run = run_of(config_map)
                if run.phase.parent and run.checkpoint.load_from:
                    parent, _ = _read_run_and_change(cluster, f"{run.phase.programme}-{run.phase.parent}", read)
                    run = run_of(config_map, known_after(parent, parent.steps)) if parent else run
                read[name] = run, _changed_at(config_map)
    return read[name]


def _changed_at(config_map: Object) -> str:
    """The API server notes when each client last changed its fields. Empty if the data is as it was created."""
    writers = dig(config_map, "metadata", "managedFields", default=[])
    last = max((writer.get("time", "") for writer in writers if dig(writer, "fieldsV1", "f:data")), default="")
    return last if last > config_map["metadata"]["creationTimestamp"] else ""


def read_last_pause(cluster: Cluster, name: str) -> float:
    """When a command last paused the release's running pods; 0 if none has."""
    try:
        return float(dig(cluster.get(kinds.CONFIG_MAP, f"{name}-pause"), "data", LAST_PAUSE, default=0))
    except (Forbidden, ValueError):
        return 0.0


def read_workload(cluster: Cluster, jobset: Object) -> Object | None:
    return newest(cluster.items(kinds.WORKLOAD, labels=f"{JOB_UID}={jobset['metadata']['uid']}"))


def lacks_prebuilt(cluster: Cluster, jobset: Object) -> bool:
    """Whether it names a Workload that is gone. Kueue makes no other for as long as it does."""
    name, namespace = label(jobset, PREBUILT), jobset["metadata"]["namespace"]
    if not name or is_finished(jobset):
        return False
    return bool(unless_forbidden(lambda: not cluster.get(kinds.WORKLOAD, name, namespace), False))


class _Lister:
    """Makes each list once, and remembers the kinds that the user may not list."""

    def __init__(self, cluster: Cluster, namespace: str | None = None) -> None:
        self.cluster, self.namespace = cluster, namespace
        self.hidden: list[str] = []
        self._lists: dict[tuple[str, str, str], list[Object]] = {}

    def __call__(self, kind: Kind, labels: str = "", fields: str = "", paged: bool = False) -> list[Object]:
        key = kind.plural, labels, fields
        if key not in self._lists:
            self._lists[key] = self._list(kind, labels, fields, paged)
        return list(self._lists[key])

    def _list(self, kind: Kind, labels: str, fields: str, paged: bool) -> list[Object]:
        try:
            return self.cluster.items(kind, labels=labels, fields=fields, namespace=self.namespace, paged=paged)
        except Forbidden:
            self.hidden.append(kind.plural)
        except NotServed:
            pass
        return []


def _may_have_stuck_pod(job: Object) -> bool:
    """Whether a pod that counts as running may be on a dead node."""
    status = job.get("status") or {}
    some_not_ready = status.get("active", 0) > status.get("ready", 0) > 0
    return bool(
        some_not_ready
        or status.get("terminating")
        or condition(job, "FailureTarget")
        or dig(job, "metadata", "deletionTimestamp")
    )


def _needs_controller(chain: list[Object]) -> bool:
    return any(map(is_gated, chain)) and not any(map(jobsets.is_failed, chain))


def _of_chain(chain: list[Object], workloads: dict[tuple[str, str], list[Object]]) -> Snapshot:
    """A snapshot of the JobSets and their Workloads alone."""
    current = jobsets.current_jobset(chain)
    position, by_jobset = chain.index(current), {}
    for jobset in chain:
        workload = newest(workloads.get((jobset["metadata"]["namespace"], _uid(jobset)), []))
        if workload:
            by_jobset[name_of(jobset)] = workload
    return Snapshot(
        jobset=current,
        earlier=tuple(chain[:position]),
        later=tuple(chain[position + 1 :]),
        workload=by_jobset.pop(name_of(current), None),
        other_workloads=by_jobset,
    )


def read_snapshot(cluster: Cluster, name: str) -> Snapshot:
    """Raises NoSuchRun."""
    chain = read_chain(cluster, name)
    lister = _Lister(cluster)
    bare = _of_chain(chain, _read_workloads(lister, chain))
    if annotation(bare.jobset, AFTER) and is_gated(bare.jobset):
        bare = replace(bare, siblings=tuple(_read_siblings(cluster, bare.release)))
    return _completed(bare, lister, {})


def read_programme(cluster: Cluster, name: str) -> ProgrammeSnapshot:
    """Raises NoSuchRun."""
    chains = read_phase_chains(cluster, name)
    if not chains:
        raise NoSuchRun(name, cluster.namespace)
    siblings = tuple(jobset for chain in chains.values() for jobset in chain)
    lister, snapshots = _Lister(cluster), {}
    runs: _ReadRuns = {}
    workloads = _read_workloads(lister, siblings)
    for phase, chain in chains.items():
        if chain:
            bare = replace(_of_chain(chain, workloads), siblings=siblings)
            is_idle = jobsets.is_completed(bare.jobset) or phases.awaited(bare.jobset, siblings)
            snapshots[phase] = _completed(bare, lister, runs, with_pods=not is_idle)
    return ProgrammeSnapshot(name=name, chains=chains, snapshots=snapshots)


def read_release(cluster: Cluster, name: str) -> Snapshot | ProgrammeSnapshot:
    """Raises NoSuchRun."""
    try:
        return read_snapshot(cluster, name)
    except NoSuchRun as error:
        try:
            return read_programme(cluster, name)
        except NoSuchRun:
            raise error from None


def read_trained(cluster: Cluster, snapshot: Snapshot) -> Snapshot:
    """Of the JobSet that has trained, with only its pod that printed the loss."""
    trained = Snapshot(jobset=jobsets.main_jobset(snapshot.chain) or snapshot.jobset, run=snapshot.run)
    index = printer_index(trained.run, trained.stage.count)
    pods = _Lister(cluster)(kinds.POD, f"{JOBSET_NAME}={name_of(trained.jobset)},{INDEX}={index}")
    return replace(trained, pods=[pod for pod in pods if belongs_to(trained.jobset, pod)])


def _read_workloads(lister: _Lister, chain: Sequence[Object]) -> dict[tuple[str, str], list[Object]]:
    return _grouped(lister(kinds.WORKLOAD, f"{JOB_UID} in ({','.join(map(_uid, chain))})"), JOB_UID)


def _completed(bare: Snapshot, lister: _Lister, runs: _ReadRuns, *, with_pods: bool = True) -> Snapshot:
    """With all that is not a JobSet or a Workload."""
    cluster, jobset, stage = lister.cluster, bare.jobset, bare.stage
    run, changed_at = _read_run_and_change(cluster, bare.name, runs)
    selector = f"{JOBSET_NAME}={name_of(jobset)}"
    jobs, pods = [], []
    if with_pods:
        jobs, pods = lister(kinds.JOB, selector), lister(kinds.POD, selector, _PENDING_OR_FAILED)
        if any(map(_may_have_stuck_pod, jobs)):
            pods += lister(kinds.POD, selector, _RUNNING)
        pods += lister(kinds.POD, f"{selector},{STAGE}={stage.name},{INDEX} in (0,{printer_index(run, stage.count)})")
    queue_exists, events = None, []
    if not is_finished(jobset):
        events = lister(kinds.EVENT, fields="type=Warning")
        # The Workload's own message can outlive its cause and hide a mistyped queue.
        if with_pods and label(jobset, QUEUE) and not condition(bare.workload, "QuotaReserved"):
            queue_exists = unless_forbidden(lambda: bool(cluster.get(kinds.LOCAL_QUEUE, label(jobset, QUEUE))), None)
    controllers = lister(kinds.POD, f"{_CONTROLLERS},{RELEASE}={bare.release}") if _needs_controller(bare.chain) else []
    return replace(
        bare,
        controllers=controllers,
        jobs=[job for job in jobs if belongs_to(jobset, job)],
        pods=list({name_of(pod): pod for pod in pods if belongs_to(jobset, pod)}.values()),
        events=events,
        queue_exists=queue_exists,
        lacks_prebuilt=not bare.workload and lacks_prebuilt(cluster, jobset),
        run=run,
        changed_at=changed_at,
        hidden=tuple(dict.fromkeys(lister.hidden)),
    )


def read_all(cluster: Cluster, namespace: str | None = None, selector: str = "") -> list[Snapshot]:
    """Every run and phase of ours, oldest first, without the resolved run or the pod that prints the loss."""
    chains = _read_chains(cluster, namespace, selector)
    if not chains:
        return []
    lister = _Lister(cluster, namespace)
    workloads = _grouped(lister(kinds.WORKLOAD, JOB_UID, paged=True), JOB_UID)
    jobs = _grouped(lister(kinds.JOB, JOBSET_NAME, paged=True), JOBSET_NAME)
    found = lister(kinds.POD, JOBSET_NAME, _PENDING_OR_FAILED, paged=True)
    maybe_stuck = sorted({name for (_, name), own in jobs.items() if any(map(_may_have_stuck_pod, own))})
    if maybe_stuck:
        found += lister(kinds.POD, f"{JOBSET_NAME} in ({','.join(maybe_stuck)})", _RUNNING, paged=True)
    pods = _grouped(found, JOBSET_NAME)
    controllers = {}
    if any(map(_needs_controller, chains)):
        controllers = _grouped(lister(kinds.POD, _CONTROLLERS, paged=True), RELEASE)
    events = lister(kinds.EVENT, fields="type=Warning", paged=True)
    queues = {(queue["metadata"]["namespace"], name_of(queue)) for queue in lister(kinds.LOCAL_QUEUE, paged=True)}
    siblings = _grouped([jobset for chain in chains for jobset in chain if label(jobset, PROGRAMME)], PROGRAMME)
    snapshots = []
    for chain in sorted(chains, key=jobsets.created_at):
        bare = _of_chain(chain, workloads)
        jobset, key = bare.jobset, (bare.namespace, name_of(bare.jobset))
        queue_exists = (bare.namespace, label(jobset, QUEUE)) in queues
        snapshots.append(
            replace(
                bare,
                siblings=tuple(siblings.get((bare.namespace, label(jobset, PROGRAMME)), ())),
                controllers=controllers.get((bare.namespace, bare.release), []),
                jobs=[job for job in jobs.get(key, []) if belongs_to(jobset, job)],
                pods=[pod for pod in pods.get(key, []) if belongs_to(jobset, pod)],
                events=events,
                queue_exists=None if "localqueues" in lister.hidden else queue_exists,
                lacks_prebuilt=not bare.workload and lacks_prebuilt(cluster, jobset),
                hidden=tuple(dict.fromkeys(lister.hidden)),
            )
        )
    return snapshots


def _read_chains(cluster: Cluster, namespace: str | None, selector: str) -> list[list[Object]]:
    """Whole chains and programmes, even if only some of their JobSets have the selected labels, as with the queue's."""

    def by_release(labels: str) -> dict[tuple[str, str], list[Object]]:
        groups: dict[tuple[str, str], list[Object]] = {}
        for jobset in cluster.items(kinds.JOBSET, labels=labels, namespace=namespace):
            groups.setdefault((jobset["metadata"]["namespace"], jobsets.release_of(jobset)), []).append(jobset)
        return groups

    found = by_release(f"{OURS},{selector}" if selector else OURS)
    programmes = {(where, label(own[0], PROGRAMME)) for (where, _), own in found.items() if label(own[0], PROGRAMME)}
    if selector and (programmes or any(len(own) < len(jobsets.chain_names(own[0])) for own in found.values())):
        found = {
            key: own
            for key, own in by_release(OURS).items()
            if key in found or (key[0], label(own[0], PROGRAMME)) in programmes
        }
    return [jobsets.in_order(own) for own in found.values()]


def _grouped(objects: list[Object], key: str) -> dict[tuple[str, str], list[Object]]:
    groups: dict[tuple[str, str], list[Object]] = {}
    for item in objects:
        groups.setdefault((item["metadata"]["namespace"], label(item, key)), []).append(item)
    return groups


def names_a_release(run: str) -> bool:
    """A name that is also a path is taken as the path."""
    return is_name(run) and not os.path.lexists(run)


@contextlib.contextmanager
def looking_up(name: str, target: Target) -> Iterator[Cluster]:
    """Connects to the cluster. Its errors also say that no folder has this name, in case one was meant."""
    no_path = "" if os.path.lexists(name) else f"{name} is no file or folder here, and "
    try:
        cluster = connect(target)
    except Unreachable:
        raise
    except PilothouseError as error:
        raise InputError(f"{no_path}a release cannot be looked up: {error}") from error
    try:
        yield cluster
    except NoSuchRun as error:
        raise InputError(f"{no_path}{error}. For a deleted run, give its gs:// folder") from error


def location_of(run: str, target: Target) -> str:
    """A release's artifact folder. A path or a URL is returned as it is."""
    return location_and_last_pause(run, target)[0]


def location_and_last_pause(run: str, target: Target) -> tuple[str, float]:
    """The folder does not show a pause until the run has been resumed. The time is 0 for a path or a URL."""
    if not names_a_release(run):
        return run, 0.0
    with looking_up(run, target) as cluster:
        current = current_run(cluster, run)
        jobset, last_pause = read_chain(cluster, current)[0], read_last_pause(cluster, current)
    folder = artifacts_of(jobset) if current == run else phases.folder_of(jobset, artifacts_of(jobset))
    if not is_bucket(folder):
        if folder:
            problem = f"writes to {folder}, which is in no bucket; name that folder where it is mounted"
        else:
            problem = "has no artifact folder; deploy with --bucket"
        raise InputError(f"{run} {problem}. `pilothouse logs {run} | pilothouse report -` reads its log")
    return folder, last_pause
