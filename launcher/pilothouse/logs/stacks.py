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
from pilothouse.clients.run_folder import RunFolder
from pilothouse.clients.storage import StoredFile
from pilothouse.errors import InputError, PilothouseError
from pilothouse.status.findings import ADMIN_PAGE, clause
from pilothouse.status.pods import main_container
from pilothouse.status.snapshot import INDEX, JOBSET_NAME, STAGE, belongs_to, current_stage, read_jobset, read_run
from pilothouse_keeper.objects import whole
from pilothouse_pod.records.artifact_format import StartId
from pilothouse_pod.spec.run import Span

AT_ONCE = 16  # pods
ANSWER_S = 30
_MAX_BYTES = 2**20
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
    problem: str = ""  # why there are none


def grouped(dumps: Iterable[Dump]) -> list[StackGroup]:
    """The smallest first, and among equals those that gave no stack."""
    groups: dict[tuple[tuple[str, ...], str], list[Dump]] = {}
    for dump in sorted(dumps, key=lambda each: each.rank):
        main = re.split(r"(?m)^(?:Current t|T)hread 0x.*$", dump.text)[-1]  # the oldest thread comes last
        frames = tuple(f"{function} ({file}:{line})" for file, line, function in _FRAME.findall(main))
        groups.setdefault((frames, "" if frames else clause(dump.text) or "no answer"), []).append(dump)
    found = [
        StackGroup(
            ranks=tuple(each.rank for each in its),
            nodes=tuple(dict.fromkeys(each.node for each in its)),
            frames=frames,
            problem=problem,
        )
        for (frames, problem), its in groups.items()
    ]
    return sorted(found, key=lambda group: (len(group.ranks), not group.problem))


def spans(numbers: Sequence[int]) -> Iterator[Span]:
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield Span(run[0], run[-1])


def running_pods(cluster: Cluster, name: str) -> list[Object]:
    """Of the current stage, by index."""
    jobset = read_jobset(cluster, name)
    mine = f"{JOBSET_NAME}={name},{STAGE}={current_stage(jobset).name}"
    pods = [pod for pod in cluster.items(POD, labels=mine, fields="status.phase=Running") if belongs_to(jobset, pod)]
    if not pods:
        raise PilothouseError(f"{name} has no running pod; `pilothouse status {name}` says why")
    return sorted(pods, key=lambda pod: whole(label(pod, INDEX)))


def require_exec(cluster: Cluster) -> None:
    if not cluster.allows("create", POD, "exec"):
        raise PilothouseError(
            f"in namespace {cluster.namespace} you may not create pods/exec; "
            f"have an administrator bind the pilothouse-user role of {ADMIN_PAGE} to you"
        )


def live(cluster: Cluster, name: str, target: Target) -> list[Dump]:
    pods, run = running_pods(cluster, name), read_run(cluster, name)
    require_exec(cluster)
    if run and label(pods[0], STAGE) != run.training_stage.name:
        raise PilothouseError(
            f"{name} is in stage {label(pods[0], STAGE)}, which has no ranks; see `pilothouse logs {name}`"
        )
    each, program = run.gpus_per_node if run else 1, Path(__file__).with_name("stack_dump.py").read_text()
    kube_config.executable()

    def ask(pod: Object) -> tuple[dict[int, str], str]:
        command = kube_config.exec_command(target, name_of(pod), main_container(pod), ["python3", "-I", "-c", program])
        try:
            result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=ANSWER_S)
        except subprocess.TimeoutExpired:
            return {}, f"its pod did not answer in {ANSWER_S} s"
        try:
            return {int(rank): str(text) for rank, text in json.loads(result.stdout).items()}, "it has no process"
        except (ValueError, AttributeError):
            return {}, f"its pod could not be asked: {result.stderr.decode(errors='replace').strip()[-300:]}"

    with ThreadPoolExecutor(AT_ONCE) as pool:
        answers = list(pool.map(ask, pods))
    if all(answer == ({}, "it has no process") for answer in answers):
        raise PilothouseError(
            f"no rank of {name} has started Python yet; see `pilothouse logs {name}`. "
            "With your own launcher, ranks answer only if resilience.watchdog=true"
        )
    dumps = {rank: Dump(rank, "", "its pod is not running") for rank in range(run.gpus if run else 0)}
    for pod, (stacks, otherwise) in zip(pods, answers, strict=True):
        first, node = whole(label(pod, INDEX)) * each, dig(pod, "spec", "nodeName", default="")
        dumps |= {
            rank: Dump(rank, node, stacks.get(rank, otherwise)) for rank in {*range(first, first + each), *stacks}
        }
    return list(dumps.values())


def stored(folder: RunFolder) -> list[Dump]:
    """Of the newest attempt that hung."""
    attempts = sorted((pods for stage in folder.stages for pods in folder.attempts(stage)), key=min, reverse=True)
    for pods in attempts:
        files = [
            (pod, int(found[1]), entry)
            for pod in pods
            for name, entry in folder.files(pod).items()
            if (found := re.fullmatch(r"files/stacks/rank-(\d{1,9})\.txt", name))
        ]

        def read(file: tuple[StartId, int, StoredFile]) -> Dump:
            pod, rank, entry = file
            text, start = folder.storage.read(entry.path, 0, _MAX_BYTES).decode(errors="replace"), folder.start(pod)
            parts = re.findall(r"(?ms)^Process (\d+)$(.*?)(?=^Process \d+$|\Z)", text)
            return Dump(
                rank, start.node if start else "", min(parts, key=lambda part: int(part[0]), default=("", text))[1]
            )

        if files:
            return folder.map(read, files)
    raise InputError(
        f"{folder.location} holds no stacks, which only a hang leaves; for a live run, give its release's name"
    )
