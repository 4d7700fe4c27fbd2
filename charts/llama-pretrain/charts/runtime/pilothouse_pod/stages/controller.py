"""The release's controller pod: it starts each JobSet of the chain when the one before has completed.

In a programme each phase has a chain. It keeps nothing in memory, so it can be killed at any moment.
Its pod has only the files that templates/controller.yaml lists.
"""

import contextlib
import functools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from http.client import HTTPException
from pathlib import Path

from pilothouse_pod.records import chain
from pilothouse_pod.stages.controller_api import CONFIG_MAPS, JOBSETS, Api, Object

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
POLL_S = 2.0
IDLE_POLL_S = 30.0  # once all have started; Argo CD may still make them anew
QUEUEING_S = 3.0  # for Kueue to see that a gate has gone
SCORING_POLL_S = 5.0


def due(jobsets: Sequence[Object | None], done: Collection[str] = ()) -> Iterator[Object]:
    """Those whose turn has come, now or earlier. One that has started stays so, whatever becomes of those before it.

    `done` names the JobSets of other chains that have done their work.
    """
    follows_success = True
    for jobset in jobsets:
        after = jobset and jobset["metadata"]["annotations"].get(chain.AFTER)
        if jobset and ((follows_success and (not after or after in done)) or not chain.is_gated(jobset)):
            yield jobset
        follows_success = jobset is not None and _has_completed(jobset)


def _has_completed(jobset: Object) -> bool:
    is_deleted = "deletionTimestamp" in jobset["metadata"]  # it may be of an earlier release of this name
    return not is_deleted and jobset.get("status", {}).get("terminalState") == "Completed"


def opening(jobset: Object) -> Object:
    """The patch that lets it start. The version makes it fail if someone has just paused the run."""
    metadata = jobset["metadata"]
    others = ",".join(gate for gate in chain.gates(jobset) if gate != chain.GATE_NAME)
    patch: Object = {
        "metadata": {"resourceVersion": metadata["resourceVersion"], "annotations": {chain.GATE: others or None}}
    }
    if chain.QUEUE not in metadata["labels"] and chain.PAUSED not in metadata["annotations"]:
        patch["spec"] = {"suspend": False}
    return patch


def advance(api: Api, runs: Sequence[str]) -> bool:
    """Returns whether a JobSet may still have to be started."""
    chains = {run: _read_chain(api, run) for run in runs}
    jobsets = {each["metadata"]["name"]: each for found in chains.values() for each in found if each}
    done = {name for name, jobset in jobsets.items() if _has_completed(jobset)}
    awaited = {each["metadata"]["annotations"].get(chain.AFTER) for each in jobsets.values() if chain.is_gated(each)}
    with contextlib.ExitStack() as held:
        ending = {name for name, each in jobsets.items() if name not in done and _is_ending(each, held)}
        waiting = [not found or _advance_run(api, jobsets[run], found, done | ending) for run, found in chains.items()]
        if ending & awaited:
            time.sleep(QUEUEING_S)
    unfinished = (jobset for name, jobset in jobsets.items() if name not in done)
    return any(waiting) or any(chain.HAND_OVER in jobset["metadata"]["annotations"] for jobset in unfinished)


def _read_chain(api: Api, run: str) -> list[Object | None]:
    main = api.call(JOBSETS, run)
    names = main["metadata"]["annotations"].get(chain.CHAIN, run).split(",") if main else []
    return [main if name == run else api.call(JOBSETS, name) for name in names]


def _is_ending(jobset: Object, held: contextlib.ExitStack) -> bool:
    """Whether its last checkpoint is final. Its pod 0, and so its quota, then stays until `held` is closed."""
    host, _, port = jobset["metadata"]["annotations"].get(chain.HAND_OVER, "").rpartition(":")
    if not host or jobset["spec"].get("suspend") or jobset.get("status", {}).get("terminalState"):
        return False
    with contextlib.suppress(OSError):  # nothing listens there while it trains
        pod = held.enter_context(socket.create_connection((host, int(port)), timeout=2))
        return bool(pod.recv(100).decode(errors="replace") == jobset["metadata"]["uid"])
    return False


def _advance_run(api: Api, main: Object, jobsets: Sequence[Object | None], done: Collection[str]) -> bool:
    if chain.CHAIN not in main["metadata"]["annotations"]:
        return False
    release = main["metadata"]["name"]
    started = list(due(jobsets, done))
    # A stage's containers take JOB_UUID from its key, so that all stages record one release.
    keys = {jobset["spec"]["replicatedJobs"][0]["name"]: main["metadata"]["uid"] for jobset in started}
    stored = (api.call(CONFIG_MAPS, f"{release}-chain") or {}).get("data", {})
    if stored != keys:
        api.call(CONFIG_MAPS, f"{release}-chain", {"data": dict.fromkeys(stored) | keys})
    for jobset in filter(chain.is_gated, started):
        api.call(JOBSETS, jobset["metadata"]["name"], opening(jobset))
        print(f"started {jobset['metadata']['name']}")
    return len(started) < len(jobsets)


def advance_scoring(api: Api, runs: Sequence[str], evaluated: Collection[str]) -> bool:
    """Returns whether anything is being scored. A JobSet that is missing may be on its way back, so has not ended."""
    from pilothouse_pod.stages import evaluator  # here, so that no fault in it can stop the stages

    chains = [_read_chain(api, run) or [None] for run in runs]
    jobsets = {each["metadata"]["name"]: each for found in chains for each in found if each}
    done = {name for name, jobset in jobsets.items() if _has_completed(jobset)}
    started = (jobset for found in chains for jobset in due(found, done))
    is_whole = all(all(found) or run in done for run, found in zip(runs, chains, strict=True))
    all_ended = is_whole and all(each.get("status", {}).get("terminalState") for each in started)
    return evaluator.advance(api, [jobsets[run] for run in evaluated if run in jobsets], all_ended)


def _repeat(work: Callable[[], bool], busy_s: float, errors: tuple[type[Exception], ...]) -> None:
    while True:
        try:
            has_work = work()
        except errors as error:
            print(f"warning: {error}; trying again")
            has_work = True
        time.sleep(busy_s if has_work else IDLE_POLL_S)


def main(namespace: str, *runs: str) -> None:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    api = Api(f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}", ACCOUNT, namespace)
    print(f"starting the stages of {', '.join(runs)} in turn")
    if evaluated := os.environ.get("PILOTHOUSE_EVALUATED"):
        # In a thread, so that neither a slow bucket nor a fault there can hold up a hand-over.
        scoring = functools.partial(advance_scoring, api, runs, evaluated.split(","))
        threading.Thread(target=_repeat, args=(scoring, SCORING_POLL_S, (Exception,)), daemon=True).start()
    _repeat(functools.partial(advance, api, runs), POLL_S, (OSError, HTTPException))


if __name__ == "__main__":
    main(*sys.argv[1:])
