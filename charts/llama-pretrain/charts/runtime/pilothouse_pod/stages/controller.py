"""The release's controller pod: it starts each JobSet of the chain when the one before has completed.

It keeps nothing in memory, so it can be killed at any moment. Its pod has only this file and records/chain.py.
"""

import json
import os
import ssl
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from pilothouse_pod.records import chain

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
POLL_S = 2.0
IDLE_POLL_S = 30.0  # once all have started; Argo CD may still make them anew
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


def due(jobsets: Sequence[Object | None]) -> Iterator[Object]:
    """Those whose turn has come, now or earlier. One that has started stays so, whatever becomes of those before it."""
    follows_success = True
    for jobset in jobsets:
        if jobset and (follows_success or not chain.is_gated(jobset)):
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


def advance(api: Api, release: str) -> bool:
    """Returns whether a JobSet may still have to be started."""
    main = api.call(_JOBSETS, release)
    if not main:
        return True
    names = main["metadata"]["annotations"][chain.CHAIN].split(",")
    jobsets = [main if name == release else api.call(_JOBSETS, name) for name in names]
    started = list(due(jobsets))
    # A stage's containers take JOB_UUID from its key, so that all stages record one release.
    keys = {jobset["spec"]["replicatedJobs"][0]["name"]: main["metadata"]["uid"] for jobset in started}
    stored = (api.call(_CONFIG_MAPS, f"{release}-chain") or {}).get("data", {})
    if stored != keys:
        api.call(_CONFIG_MAPS, f"{release}-chain", {"data": dict.fromkeys(stored) | keys})
    for jobset in filter(chain.is_gated, started):
        api.call(_JOBSETS, jobset["metadata"]["name"], opening(jobset))
        print(f"started {jobset['metadata']['name']}")
    return len(started) < len(names)


def main(namespace: str, release: str) -> None:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    api = Api(f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}", ACCOUNT, namespace)
    print(f"starting the stages of {release} in turn")
    while True:
        try:
            has_work = advance(api, release)
        except (OSError, HTTPException) as error:
            print(f"warning: {error}; trying again")
            has_work = True
        time.sleep(POLL_S if has_work else IDLE_POLL_S)


if __name__ == "__main__":
    main(*sys.argv[1:])
