"""A trace of a live run's next steps, asked for by a command in each rank's pod."""

import contextlib
import json
import subprocess
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from pilothouse.clients import kube_config
from pilothouse.clients.kube_kinds import label, name_of
from pilothouse.clients.request import Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse.logs.stacks import ANSWER_S, require_exec, running_pods
from pilothouse.status.pods import main_container
from pilothouse.status.snapshot import INDEX, STAGE, current_run, looking_up, names_a_release, read_run
from pilothouse.text import at_home
from pilothouse_keeper.objects import whole
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.profile_requests import FAILED, Trace
from pilothouse_pod.spec import run as runs
from pilothouse_pod.spec.engines import engine_of

DEFAULT_STEPS, MOST_STEPS, MOST_RANKS, TIMEOUT_S = 3, 20, 16, 1800
_ASK = ["sh", "-c", 'exec python3 "$PILOTHOUSE_RUNTIME" profile "$0"']
_UNKNOWN_ROLE = b"This runs inside a pod"


@dataclass(frozen=True)
class _Pod:
    command: list[str]
    env: dict[str, str] | None = None


def profile(
    name: str,
    target: Target,
    steps: int = DEFAULT_STEPS,
    ranks: Sequence[int] = (0,),
    timeout_s: float = TIMEOUT_S,
    on_news: Callable[[Trace], object] = lambda _: None,
) -> list[Trace]:
    """`name` is a release, or the folder of a local run. A trace that is not over at the timeout still goes on."""
    ranks = sorted(set(ranks))
    if not 1 <= steps <= MOST_STEPS:
        raise InputError(f"{steps} steps cannot be traced, as a trace is kept in memory; ask for 1 to {MOST_STEPS}")
    if not 1 <= len(ranks) <= MOST_RANKS:
        raise InputError(f"{len(ranks)} ranks cannot be traced at once; ask for 1 to {MOST_RANKS}")
    run, stage, pods = _on_cluster(name, target) if names_a_release(name) else _on_this_machine(name)
    if not engine_of(run).traces_on_demand:
        raise InputError(f"{name} uses the {run.engine} engine, and only the bridge engine can be traced while it runs")
    if stage != run.training_stage.name:
        raise PilothouseError(f"{name} is in stage {stage}, which makes no steps; ask again once it trains")
    if ranks[0] < 0 or ranks[-1] >= run.gpus:
        raise InputError(f"{name} has no rank {ranks[0] if ranks[0] < 0 else ranks[-1]}; use 0 to {run.gpus - 1}")
    deadline, request = time.monotonic() + timeout_s, uuid.uuid4().hex

    def follow(rank: int) -> Trace:
        trace, pod = Trace(id=request, rank=rank, steps=steps), pods.get(rank // run.gpus_per_node)
        while True:
            before, trace = trace, _ask(pod, trace)
            if trace != before:
                on_news(trace)
            if trace.is_over or time.monotonic() > deadline:
                return trace

    pool = ThreadPoolExecutor(len(ranks))
    try:
        return list(pool.map(follow, ranks))
    finally:
        deadline = 0  # after Ctrl-C
        pool.shutdown(wait=False)


def _ask(pod: _Pod | None, known: Trace) -> Trace:
    if not pod:
        return replace(known, state=FAILED, reason="its pod is not running")
    command = [*pod.command, jsonform.dump(known).decode()]
    try:
        done = subprocess.run(command, env=pod.env, capture_output=True, stdin=subprocess.DEVNULL, timeout=ANSWER_S)
        return jsonform.load(Trace, json.loads(done.stdout))
    except subprocess.TimeoutExpired:
        reason = f"its pod did not answer in {ANSWER_S} s"
    except ValueError:
        reason = f"its pod has ended, or cannot be reached: {done.stderr.decode(errors='replace').strip()[-200:]}"
        if _UNKNOWN_ROLE in done.stderr:
            reason = "it runs an earlier release of Pilothouse; `pilothouse update` brings this one"
    return replace(known, state=FAILED, location="", reason=reason)


def _on_cluster(name: str, target: Target) -> tuple[runs.Run, str, dict[int, _Pod]]:
    with looking_up(name, target) as cluster:
        found, run = running_pods(cluster, name), read_run(cluster, current_run(cluster, name))
        require_exec(cluster)
    if not run:
        raise PilothouseError(f"the settings of {name} cannot be read; see `pilothouse status {name}`")
    kube_config.executable()  # raises if kubectl is missing
    target = replace(target, namespace=cluster.namespace)
    pods = {
        whole(label(pod, INDEX)): _Pod(kube_config.exec_command(target, name_of(pod), main_container(pod), _ASK))
        for pod in found
    }
    return run, label(found[0], STAGE), pods


def _on_this_machine(location: str) -> tuple[runs.Run, str, dict[int, _Pod]]:
    folder, found = at_home(Path(location)).resolve(), {}
    for process in psutil.process_iter(["cmdline"]):
        if (process.info["cmdline"] or [""])[-1] == "supervise":
            with contextlib.suppress(psutil.Error, OSError, KeyError, ValueError):
                env = process.environ()
                run = runs.read_run(env["PILOTHOUSE_RUN_FILE"])
                if str(folder) in (run.artifacts.folder, run.phase.folder):
                    found[int(env["JOB_COMPLETION_INDEX"])] = (run, env)
    if not found:
        raise PilothouseError(
            f"no `pilothouse run` of yours is writing to {location} on this machine; for a run on a cluster, "
            "give its release's name"
        )
    run, env = next(iter(found.values()))
    return run, env["PILOTHOUSE_STAGE"], {index: _Pod(_ASK, env) for index, (_, env) in found.items()}
