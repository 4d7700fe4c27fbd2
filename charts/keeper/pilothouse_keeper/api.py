"""The API server, as a pod reaches it with its service account."""

import json
import ssl
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from pilothouse_keeper.objects import OURS, POD, RELEASE, Kind, Object, dig, label, unix
from pilothouse_keeper.repairs import Write

READ_S = 30
WATCH_S = 60  # a connection that has silently died is noticed after WATCH_S + READ_S
# The large lists in pods, nodes and Workloads. No decision reads them, so they are dropped while parsing.
_UNUSED_LISTS = ("managedFields", "volumes", "volumeMounts", "env", "images", "podSets")


class Api:
    """Its methods raise OSError, of which urllib's HTTPError is one."""

    def __init__(self, server: str, account: Path) -> None:
        self._server, self._token = server, account / "token"
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=account / "ca.crt"))
        self._opener = urllib.request.build_opener(https, urllib.request.ProxyHandler({}))

    def read(self, kind: Kind, version: str, query: Object) -> Object:
        """A list across namespaces, in one request however long it is."""
        with self._open("GET", kind.path(version), query) as response:
            return dict(json.load(response, object_hook=_drop_unused))

    def watch(self, kind: Kind, version: str, query: Object) -> Iterator[Object]:
        query = {**query, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": WATCH_S}
        with self._open("GET", kind.path(version), query, timeout_s=WATCH_S + READ_S) as response:
            for line in response:
                yield json.loads(line, object_hook=_drop_unused)

    def last_line_at(self, namespace: str, pod: str) -> float:
        """When the pod last printed, by the kubelet's clock. Only the line's timestamp is fetched."""
        query = {"container": "workload", "tailLines": 1, "timestamps": "true", "limitBytes": 30}
        with self._open("GET", POD.path("v1", namespace, pod, "log"), query) as response:
            return unix(response.read(30).decode().partition(" ")[0])

    def send(self, write: Write) -> None:
        path = write.kind.path(write.kind.versions[0], write.namespace, write.name, write.subresource)
        self._open(write.method, path, {}, write.body).close()

    def _open(self, method: str, path: list[str], query: Object, body: Any = None, timeout_s: int = READ_S) -> Any:
        headers = {
            "Authorization": f"Bearer {self._token.read_text().strip()}",  # the kubelet renews it
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
            "User-Agent": "pilothouse-keeper",
        }
        url = "/".join([self._server, *(quote(part, safe="") for part in path)]) + f"?{urlencode(query)}"
        data = None if body is None else json.dumps(body).encode()
        return self._opener.open(urllib.request.Request(url, data, headers, method=method), timeout=timeout_s)


def _drop_unused(part: Object) -> Object:
    if isinstance(part.get("podSets"), list):  # nothing else shows that a Workload with no pods is ours
        key, value = OURS.split("=")
        templates = [dig(pods, "template") for pods in part["podSets"]]
        part["ours"] = any(label(template, key) == value for template in templates)
        part["release"] = next((label(template, RELEASE) for template in templates), "")
    for key in _UNUSED_LISTS:
        if isinstance(part.get(key), list):
            del part[key]
    return part
