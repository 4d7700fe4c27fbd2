"""The few requests that the release's controller makes of the API server."""

import json
import ssl
import urllib.request
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

JOBSETS, JOBS = "apis/jobset.x-k8s.io/v1alpha2/namespaces/{}/jobsets", "apis/batch/v1/namespaces/{}/jobs"
CONFIG_MAPS, PODS = "api/v1/namespaces/{}/configmaps", "api/v1/namespaces/{}/pods"

Object = dict[str, Any]


class Api:
    def __init__(self, server: str, account: Path, namespace: str) -> None:
        self._server, self._token, self._namespace = server, account / "token", namespace
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=account / "ca.crt"))
        self._opener = urllib.request.build_opener(https, urllib.request.ProxyHandler({}))

    def call(self, kind: str, name: str, patch: Object | None = None) -> Object | None:
        """Reads or patches the object. None if there is none."""
        return self._send("PATCH" if patch else "GET", kind, name, patch, "merge-patch+json")

    def create(self, kind: str, document: Object) -> Object | None:
        name = f"{document['metadata']['name']}?fieldManager=pilothouse-controller"
        return self._send("PATCH", kind, name, document, "apply-patch+yaml")

    def delete(self, kind: str, name: str) -> None:
        """At once, even from a dead node. A Job's pod still gets its grace period."""
        self._send("DELETE", kind, name, {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}, "json")

    def _send(self, method: str, kind: str, name: str, body: Object | None, form: str) -> Object | None:
        request = urllib.request.Request(
            f"{self._server}/{kind.format(self._namespace)}/{name}",
            data=json.dumps(body).encode() if body else None,
            method=method,
        )
        request.add_header("Authorization", f"Bearer {self._token.read_text().strip()}")  # the kubelet renews it
        request.add_header("Content-Type", f"application/{form}")
        try:
            with self._opener.open(request, timeout=30) as response:
                return dict(json.load(response))
        except HTTPError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                return None
            raise OSError(f"{method} {name}: {error.read().decode(errors='replace'):.500}") from error
