"""Rendering a request with Helm, and resolving the run from the result."""

import base64
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from pilothouse.clients import helm
from pilothouse.clients.request import Request, origin_of
from pilothouse.errors import InputError
from pilothouse.paths import CHART, RUNTIME
from pilothouse_pod.records import jsonform
from pilothouse_pod.spec.allocation import ALLOCATION_FILE, Known
from pilothouse_pod.spec.resolve import resolve_json
from pilothouse_pod.spec.run import Run

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# A template that gives the allocation for each of several values files, or "" where the chart refuses one.
_RESOLVE_MANY = """runs:
{{- range .Values.documents }}
  {{- $values := mergeOverwrite (omit $.Values "documents" | deepCopy) (fromYaml .) }}
  {{- $root := dict "Values" $values "Release" $.Release "Chart" $.Chart "Files" $.Files }}
  {{- $outcome := include "pilothouse.resolve" $root }}
  - {{ contains "refused" $outcome | ternary "" (toJson $values.resolved.allocation) | b64enc | quote }}
{{- end }}
"""
# Replaces the chart's own helper, which would stop at the first refusal.
_NOTE_REFUSALS = '{{ define "pilothouse.failOn" }}{{ if . }}refused{{ end }}{{ end }}'


@dataclass(frozen=True)
class Rendered:
    text: str

    @functools.cached_property
    def objects(self) -> list[dict[str, Any]]:
        return [document for document in yaml.load_all(self.text, _LOADER) if document]

    def of_kind(self, kind: str) -> list[dict[str, Any]]:
        return [document for document in self.objects if document["kind"] == kind]

    @property
    def jobsets(self) -> list[dict[str, Any]]:
        """One for each stage, in their order."""
        return self.of_kind("JobSet")

    @property
    def jobset(self) -> dict[str, Any]:
        """The training stage's, which has the release's name."""
        return self.jobsets[self.run.stages.index(self.run.training_stage)]

    @property
    def pod(self) -> dict[str, Any]:
        """The training stage's pod template."""
        return dict(self.jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"])

    @functools.cached_property
    def secrets(self) -> dict[str, dict[str, str]]:
        """The decoded data of the release's own Secret, by the Secret's name."""
        return {
            secret["metadata"]["name"]: {key: base64.b64decode(data).decode() for key, data in secret["data"].items()}
            for secret in self.of_kind("Secret")
        }

    def source(self, template: str) -> str:
        """The text that one template gave."""
        documents = re.split(r"(?m)^---\n", self.text)
        return "---\n".join(text for text in documents if text.partition("\n")[0].endswith(f"/templates/{template}"))

    @functools.cached_property
    def run(self) -> Run:
        return run_of(self._run_config_map)

    @property
    def has_own_launcher(self) -> bool:
        return bool(json.loads(self._run_config_map["data"][ALLOCATION_FILE])["ownLauncher"])

    @functools.cached_property
    def _run_config_map(self) -> dict[str, Any]:
        return dict(yaml.load(self.source("configmap-run.yaml"), _LOADER))


def planning_notices(run: Run) -> tuple[str, ...]:
    """The run's notices, without those that matter only when it is installed."""
    return tuple(notice for notice in run.notices if notice not in run.install_notices)


def run_of(config_map: dict[str, Any]) -> Run:
    """The run in a release's `NAME-run` ConfigMap."""
    files = config_map["data"]
    if ALLOCATION_FILE in files:
        return resolve_json(files[ALLOCATION_FILE])
    return jsonform.load(Run, json.loads(files["run.json"]))  # an older release, whose chart resolved it


def render(request: Request, *, may_be_refused: bool = False) -> Rendered:
    """Raises InputError if the chart refuses the values, or if `resolve()` does and that is not allowed for."""
    try:
        rendered = Rendered(helm.template(_from_here(request)))
        if not may_be_refused:
            _accepted(rendered.run)
    except InputError as error:
        raise type(error)(f"{error}{_site_file_hint(str(error), request)}") from None
    return rendered


def with_known(request: Request, known: Known) -> Request:
    """So that the run resolves here as it will in its pods."""
    return request.with_values({"known": json.dumps(asdict(known))})


def _accepted(run: Run) -> Run:
    if run.refusals:
        raise InputError(helm.listed(run.refusals))
    return run


def _site_file_hint(refusal: str, request: Request) -> str:
    """A user may not know that the site file sets a key that the refusal names."""
    keys = re.findall(r"(?:^|- )(?:\w+\.)*(\w+)(?:[:=\[]| has )", refusal)
    conflicting = re.findall(r"\b(?:\w+\.)+(\w+)", refusal) if re.search(r"\b(keep one|both)\b", refusal) else []
    hints = (
        (conflicting, "one of them; set it to null to unset it"),
        (keys, "that value, unless you override it"),
    )
    for words, hint in hints:
        if any(re.search(rf"\b{key}\W?:", request.site) for key in words):
            return f" ({origin_of(request.site)} sets {hint})"
    return ""


def _from_here(request: Request) -> Request:
    """Default workingFolder to the current folder. The stored values of a local run already name theirs."""
    return request.over(Request(name="").with_values({"workingFolder": os.getcwd()}))


def resolve_many(documents: Sequence[str]) -> list[Run]:
    """The run of each values file, from one call of Helm that renders only their allocations."""
    return [_accepted(run) for run in _resolved(Request(name="run"), documents, _RESOLVE_MANY) if run]


def resolve_changes(request: Request, changes: Sequence[Mapping[str, Any]]) -> list[Run | None]:
    """The request's run after each change of values, by dotted keys; None where it is refused."""
    documents = [Request(name="").with_values(change).documents[0] for change in changes]
    runs = _resolved(_from_here(request), documents, _NOTE_REFUSALS + _RESOLVE_MANY)
    return [run if run and not run.refusals else None for run in runs]


def _resolved(request: Request, documents: Sequence[str], template: str) -> list[Run | None]:
    with tempfile.TemporaryDirectory(prefix="pilothouse-chart-") as folder:
        chart = Path(folder, CHART.name)
        shutil.copytree(CHART, chart, ignore=shutil.ignore_patterns(RUNTIME.name, "values.schema.json", "*.txt"))
        for manifest in chart.glob("templates/*.yaml"):
            manifest.unlink()
        (chart / "templates/runs.yaml").write_text(template)
        text = helm.template(request.with_values({"documents": list(documents)}), chart)
    allocations = yaml.load(text, _LOADER)["runs"]
    return [resolve_json(base64.b64decode(each)) if each else None for each in allocations]


def given_values(request: Request) -> dict[str, Any]:
    """All that the request sets, as one tree. Helm merges it, in a chart that has no values of its own."""
    with tempfile.TemporaryDirectory(prefix="pilothouse-chart-") as folder:
        Path(folder, "templates").mkdir()
        Path(folder, "Chart.yaml").write_text("{apiVersion: v2, name: given, version: 1.0.0}")
        Path(folder, "templates/given.yaml").write_text("given: {{ toJson .Values | b64enc }}")
        text = helm.template(request, Path(folder))
    return dict(json.loads(base64.b64decode(yaml.load(text, _LOADER)["given"])))
