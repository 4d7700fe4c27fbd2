"""The release's controller pod: it starts each JobSet of the chain when the one before has completed.

In a programme each phase has a chain. It keeps nothing in memory, so it can be killed at any moment.
Its pod has only this file and records/chain.py.
"""

import contextlib
import json
import os
import socket
import ssl
import sys
import time
import urllib.request
from collections.abc import Collection, Iterator, Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from pilothouse_pod.records import chain

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
POLL_S = 2.0
IDLE_POLL_S = 30.0  # once all have started; Argo CD may still make them anew
QUEUEING_S = 3.0  # for Kueue to see that a gate has gone
_JOBSETS, _CONFIG_MAPS = "apis/jobset.x-k8s.io/v1alpha2/namespaces/{}/jobsets", "api/v1/namespaces/{}/configmaps"

Object = dict[str, Any]


class Api:
    def __init__(self, server: str, account: Path, namespace: str) -> None:
        self._server, self._token, self._namespace = server, account / "token", namespace
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=account / "ca.crt"))
        self._opener = urllib.request.build_opener(https, urllib.request.ProxyHandler({}))

    def call(self, kind: str, name: str, patch: Object | None = None) -> Object | None:
        """Reads or patches the object. None if there is none."""
        request = urllib.request.Request(
            f"{self._server}/{kind.format(self._namespace)}/{name}",
            data=json.dumps(patch).encode() if patch else None,
            method="PATCH" if patch else "GET",
        )
        request.add_header("Authorization", f"Bearer {self._token.read_text().strip()}")  # the kubelet renews it
        request.add_header("Content-Type", "application/merge-patch+json")
        try:
            with self._opener.open(request, timeout=30) as response:
                return dict(json.load(response))
        except HTTPError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                return None
            raise OSError(f"{request.method} {name}: {error.read().decode(errors='replace'):.500}") from error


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
    main = api.call(_JOBSETS, run)
    names = main["metadata"]["annotations"][chain.CHAIN].split(",") if main else []
    return [main if name == run else api.call(_JOBSETS, name) for name in names]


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
    release = main["metadata"]["name"]
    started = list(due(jobsets, done))
    # A stage's containers take JOB_UUID from its key, so that all stages record one release.
    keys = {jobset["spec"]["replicatedJobs"][0]["name"]: main["metadata"]["uid"] for jobset in started}
    stored = (api.call(_CONFIG_MAPS, f"{release}-chain") or {}).get("data", {})
    if stored != keys:
        api.call(_CONFIG_MAPS, f"{release}-chain", {"data": dict.fromkeys(stored) | keys})
    for jobset in filter(chain.is_gated, started):
        api.call(_JOBSETS, jobset["metadata"]["name"], opening(jobset))
        print(f"started {jobset['metadata']['name']}")
    return len(started) < len(jobsets)


def main(namespace: str, *runs: str) -> None:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    api = Api(f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}", ACCOUNT, namespace)
    print(f"starting the stages of {', '.join(runs)} in turn")
    while True:
        try:
            has_work = advance(api, runs)
        except (OSError, HTTPException) as error:
            print(f"warning: {error}; trying again")
            has_work = True
        time.sleep(POLL_S if has_work else IDLE_POLL_S)


if __name__ == "__main__":
    main(*sys.argv[1:])
