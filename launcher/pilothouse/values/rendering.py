"""Rendering a request with Helm, and reading the result."""

import base64
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pilothouse.clients import helm
from pilothouse.clients.request import Request
from pilothouse.paths import CHART, RUNTIME
from pilothouse_pod.records import jsonform
from pilothouse_pod.spec.run import Run

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_RESOLVE_MANY = """runs:
{{- range .Values.documents }}
  {{- $values := mergeOverwrite (omit $.Values "documents" | deepCopy) (fromYaml .) }}
  {{- $root := dict "Values" $values "Release" $.Release "Chart" $.Chart "Files" $.Files }}
  {{- $said := include "pilothouse.resolve" $root }}
  - {{ contains "refused" $said | ternary false $values.resolved.run | toJson | include "pilothouse.escaped" }}
{{- end }}
"""
# How the chart's notices about queues and buckets begin.
_ABOUT_THE_CLUSTER = ("there is no queue", "there is no artifact folder", "the pods write as", "profiles and Tensor")
_NOTE_REFUSALS = '{{ define "pilothouse.failOn" }}{{ if . }}refused{{ end }}{{ end }}'  # in place of the chart's


@dataclass(frozen=True)
class Rendered:
    text: str

    @functools.cached_property
    def objects(self) -> list[dict[str, Any]]:
        return [document for document in yaml.load_all(self.text, _LOADER) if document]

    def of_kind(self, kind: str) -> list[dict[str, Any]]:
        return [document for document in self.objects if document["kind"] == kind]

    @property
    def jobset(self) -> dict[str, Any]:
        return self.of_kind("JobSet")[0]

    @property
    def pod(self) -> dict[str, Any]:
        """The training stage's pod template."""
        job = self.jobset["spec"]["replicatedJobs"][self.run.stages.index(self.run.training_stage)]
        return dict(job["template"]["spec"]["template"])

    def source(self, template: str) -> str:
        """The text that one template gave."""
        documents = re.split(r"(?m)^---\n", self.text)
        return next(text for text in documents if text.partition("\n")[0].endswith(f"/templates/{template}"))

    @functools.cached_property
    def run(self) -> Run:
        return run_of(yaml.load(self.source("configmap-run.yaml"), _LOADER))


def planning_notices(run: Run) -> tuple[str, ...]:
    """Without those that matter only to an install."""
    return tuple(notice for notice in run.notices if not notice.startswith(_ABOUT_THE_CLUSTER))


def run_of(config_map: dict[str, Any]) -> Run:
    """The run in a release's `NAME-run` ConfigMap."""
    return jsonform.load(Run, json.loads(config_map["data"]["run.json"]))


def render(request: Request) -> Rendered:
    """Raises InputError with the chart's own message if it refuses the values."""
    return Rendered(helm.template(_from_here(request)))


def _from_here(request: Request) -> Request:
    """Unless the values are those that a local run kept, which say where it was started."""
    return request.over(Request(name="").with_values({"workingFolder": os.getcwd()}))


def resolve_many(documents: Sequence[str]) -> list[Run]:
    """The run of each values file, from one call of Helm: the chart's own steps, with no manifests around them."""
    return [jsonform.load(Run, run) for run in _resolved(Request(name="run"), documents, _RESOLVE_MANY)]


def resolve_changes(request: Request, changes: Sequence[Mapping[str, Any]]) -> list[Run | None]:
    """The request's run after each change of values, by dotted keys; None where the chart refuses it."""
    documents = [Request(name="").with_values(change).documents[0] for change in changes]
    runs = _resolved(_from_here(request), documents, _NOTE_REFUSALS + _RESOLVE_MANY)
    return [jsonform.load(Run, run) if run else None for run in runs]


def _resolved(request: Request, documents: Sequence[str], template: str) -> list[Any]:
    with tempfile.TemporaryDirectory(prefix="pilothouse-chart-") as folder:
        chart = Path(folder, CHART.name)
        shutil.copytree(CHART, chart, ignore=shutil.ignore_patterns(RUNTIME.name, "values.schema.json", "*.txt"))
        for manifest in chart.glob("templates/*.yaml"):
            manifest.unlink()
        (chart / "templates/runs.yaml").write_text(template)
        text = helm.template(request.with_values({"documents": list(documents)}), chart)
    return list(yaml.load(text, _LOADER)["runs"])


def given_values(request: Request) -> dict[str, Any]:
    """All that the request sets, as one tree. Helm merges it, in a chart that has no values of its own."""
    with tempfile.TemporaryDirectory(prefix="pilothouse-chart-") as folder:
        Path(folder, "templates").mkdir()
        Path(folder, "Chart.yaml").write_text("{apiVersion: v2, name: given, version: 1.0.0}")
        Path(folder, "templates/given.yaml").write_text("given: {{ toJson .Values | b64enc }}")
        text = helm.template(request, Path(folder))
    return dict(json.loads(base64.b64decode(yaml.load(text, _LOADER)["given"])))
