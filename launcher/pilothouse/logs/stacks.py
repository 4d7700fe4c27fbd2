"""Every rank's Python stack, from a run's pods or from what a hang left, grouped by where the ranks are."""

import itertools
import json
import re
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pilothouse.clients import kube_config
from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import POD, Object, dig, label, name_of
from pilothouse.clients.request import Target
from pilothouse.clients.run_folder import RunFolder, attempts_of
from pilothouse.clients.storage import StoredFile
from pilothouse.errors import InputError, PilothouseError
from pilothouse.status.findings import ADMIN_PAGE, clause
from pilothouse.status.jobsets import current_jobset, current_stage
from pilothouse.status.pods import main_container
from pilothouse.status.snapshot import INDEX, JOBSET_NAME, STAGE, belongs_to, current_run, read_chain, read_run
from pilothouse_keeper.objects import whole
from pilothouse_pod.records.artifact_format import StartId
from pilothouse_pod.spec.run import Span

PARALLEL_PODS = 16  # pods
ANSWER_S = 30
_MAX_BYTES = 2**20
_NO_PROCESS = "it has no process"
_FRAME = re.compile(r'(?m)^ +File "(.*)", line (\S+) in (.*)$')


@dataclass(frozen=True)
class Dump:
    rank: int
    node: str
    text: str  # as Python's faulthandler wrote it, or else why there is none


@dataclass(frozen=True, kw_only=True)
class StackGroup:
    ranks: tuple[int, ...]
    nodes: tuple[str, ...]
    frames: tuple[str, ...]  # of the main thread, innermost first
    problem: str = ""  # why there are no frames


def grouped(dumps: Iterable[Dump]) -> list[StackGroup]:
    """Groups the ranks by their stack. The smallest group is first; of equal ones, that without a stack."""
    groups: dict[tuple[tuple[str, ...], str], list[Dump]] = {}
    for dump in sorted(dumps, key=lambda each: each.rank):
        main = re.split(r"(?m)^(?:Current t|T)hread 0x.*$", dump.text)[-1]  # the oldest thread comes last
        frames = tuple(f"{function} ({file}:{line})" for file, line, function in _FRAME.findall(main))
        problem = "" if frames else (clause(dump.text) or "no answer")
        groups.setdefault((frames, problem), []).append(dump)
    found = [
        StackGroup(
            ranks=tuple(each.rank for each in members),
            nodes=tuple(dict.fromkeys(each.node for each in members)),
            frames=frames,
            problem=problem,
        )
        for (frames, problem), members in groups.items()
    ]
    return sorted(found, key=lambda group: (len(group.ranks), not group.problem))


def spans(numbers: Sequence[int]) -> Iterator[Span]:
    """Sorted numbers as ranges of consecutive ones."""
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield Span(run[0], run[-1])


def running_pods(cluster: Cluster, name: str) -> list[Object]:
    """The running pods of the current stage, by index. For a programme, those of its current phase."""
    jobset = current_jobset(read_chain(cluster, current_run(cluster, name)))
    selector = f"{JOBSET_NAME}={name_of(jobset)},{STAGE}={current_stage(jobset).name}"
    pods = [
        pod for pod in cluster.items(POD, labels=selector, fields="status.phase=Running") if belongs_to(jobset, pod)
    ]
    if not pods:
        raise PilothouseError(f"{name} has no running pod; `pilothouse status {name}` says why")
    return sorted(pods, key=lambda pod: whole(label(pod, INDEX)))


def require_exec(cluster: Cluster) -> None:
    if not cluster.allows("create", POD, "exec"):
        raise PilothouseError(
            f"in namespace {cluster.namespace} you may not create pods/exec; "
            f"have an administrator bind the pilothouse-user role of {ADMIN_PAGE} to you"
        )


def live_dumps(cluster: Cluster, name: str, target: Target) -> list[Dump]:
    pods, run = running_pods(cluster, name), read_run(cluster, current_run(cluster, name))
    require_exec(cluster)
    if run and label(pods[0], STAGE) != run.training_stage.name:
        raise PilothouseError(
            f"{name} is in stage {label(pods[0], STAGE)}, which has no ranks; see `pilothouse logs {name}`"
        )
    ranks_per_pod = run.gpus_per_node if run else 1
    program = Path(__file__).with_name("stack_dump.py").read_text()
    kube_config.executable()  # raises if kubectl is missing

    def ask(pod: Object) -> tuple[dict[int, str], str]:
        """The stacks by rank, and the reason to give for a rank that is not among them."""
        command = kube_config.exec_command(target, name_of(pod), main_container(pod), ["python3", "-I", "-c", program])
        try:
            result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=ANSWER_S)
        except subprocess.TimeoutExpired:
            return {}, f"its pod did not answer in {ANSWER_S} s"
        try:
            return {int(rank): str(text) for rank, text in json.loads(result.stdout).items()}, _NO_PROCESS
        except (ValueError, AttributeError):
            return {}, f"its pod could not be asked: {result.stderr.decode(errors='replace').strip()[-300:]}"

    with ThreadPoolExecutor(PARALLEL_PODS) as pool:
        answers = list(pool.map(ask, pods))
    if all(answer == ({}, _NO_PROCESS) for answer in answers):
        raise PilothouseError(
            f"no rank of {name} has started Python yet; see `pilothouse logs {name}`. "
            "With your own launcher, ranks answer only if resilience.watchdog=true"
        )
    dumps = {rank: Dump(rank, "", "its pod is not running") for rank in range(run.gpus if run else 0)}
    for pod, (stacks, reason) in zip(pods, answers, strict=True):
        first = whole(label(pod, INDEX)) * ranks_per_pod
        node = dig(pod, "spec", "nodeName", default="")
        for rank in {*range(first, first + ranks_per_pod), *stacks}:
            dumps[rank] = Dump(rank, node, stacks.get(rank, reason))
    return list(dumps.values())


def stored_dumps(folder: RunFolder) -> list[Dump]:
    """The stacks of the newest attempt that hung."""
    for pods in reversed(attempts_of(folder)):
        files = []
        for pod in pods:
            for name, entry in folder.files(pod).items():
                match = re.fullmatch(r"files/stacks/rank-(\d{1,9})\.txt", name)
                if match:
                    files.append((pod, int(match[1]), entry))
        if files:
            return folder.map(lambda file: _read_dump(folder, *file), files)
    raise InputError(
        f"{folder.location} holds no stacks, which are stored only after a hang; "
        "for a live run, give its release's name"
    )


def _read_dump(folder: RunFolder, pod: StartId, rank: int, entry: StoredFile) -> Dump:
    text = folder.storage.read(entry.path, 0, _MAX_BYTES).decode(errors="replace")
    processes = re.findall(r"(?ms)^Process (\d+)$(.*?)(?=^Process \d+$|\Z)", text)
    if processes:  # the rank has a lower process id than its data loaders
        _, text = min(processes, key=lambda process: int(process[0]))
    start = folder.start(pod)
    return Dump(rank, start.node if start else "", text)
