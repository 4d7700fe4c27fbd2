"""Rendering a request with Helm, and resolving the run from the result."""

import base64
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from pilothouse.clients import helm
from pilothouse.clients.request import Request, origin_of
from pilothouse.errors import InputError
from pilothouse.paths import CHART, RUNTIME
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.backlog import OBJECTS_FILE
from pilothouse_pod.records.chain import PHASE
from pilothouse_pod.spec.allocation import ALLOCATION_FILE, Known
from pilothouse_pod.spec.origin import known_after
from pilothouse_pod.spec.plugin import PLUGIN_FILE, mistakes_in
from pilothouse_pod.spec.resolve import resolve_json
from pilothouse_pod.spec.run import Run

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PHASE_LABEL = re.compile(rf'(?m)^    {PHASE}: "?([-a-z0-9]+)"?$')
# A template that gives the allocation for each of several values files, or "" where the chart refuses one.
# For a programme it gives the first phase's, and skips the seal, which needs the pods' code.
_RESOLVE_MANY = """{{ define "pilothouse.seal" }}{{ include "pilothouse.resolve" . }}{{ end }}runs:
{{- range .Values.documents }}
  {{- $values := mergeOverwrite (omit $.Values "documents" | deepCopy) (fromYaml .) }}
  {{- $root := dict "Values" $values "Release" $.Release "Chart" $.Chart "Files" $.Files "Subcharts" $.Subcharts }}
  {{- if $values.phases -}}
    {{- $_ := include "pilothouse.programme" $root }}{{ $root = first $values.phaseRoots }}{{ $values = $root.Values -}}
  {{- end }}
  {{- $outcome := include "pilothouse.resolve" $root }}
  - {{ contains "refused" $outcome | ternary "" (toJson $values.resolved.allocation) | b64enc | quote }}
{{- end }}
"""
# Replaces the chart's own helper, which would stop at the first refusal.
_NOTE_REFUSALS = '{{ define "pilothouse.failOn" }}{{ if . }}refused{{ end }}{{ end }}'


@dataclass(frozen=True)
class Rendered:
    text: str
    known: Known | None = None  # for a phase: what it will find of its parent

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
    def evaluator(self) -> dict[str, Any] | None:
        """What the controller makes to score the run, if it does."""
        settings = yaml.load(self.source("configmap-evaluator.yaml"), _LOADER)
        return dict(json.loads(settings["data"][OBJECTS_FILE])) if settings else None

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
        return run_of(self._run_config_map, self.known)

    @property
    def values(self) -> dict[str, Any]:
        """As the artifact folder keeps them, and so with secrets masked. A phase's are those of an ordinary run."""
        stored = [each["data"].get("values.json") for each in self.of_kind("ConfigMap") if "data" in each]
        stored += [secret.get("values.values.json") for secret in self.secrets.values()]
        values = json.loads(next(filter(None, stored), "{}"))
        return {key: value for key, value in values.items() if key != "programme"}

    @property
    def plugin(self) -> str:
        """The text of training.plugin, with any credential in it."""
        hidden = self.secrets.get(f"{self.run.name}-tokens", {}).get(f"plugin.{PLUGIN_FILE}", "")
        return str(self.allocation.get("plugin") or hidden)

    @property
    def has_own_launcher(self) -> bool:
        return bool(self.allocation["ownLauncher"])

    @property
    def allocation(self) -> dict[str, Any]:
        return dict(json.loads(self._run_config_map["data"][ALLOCATION_FILE]))

    @functools.cached_property
    def _run_config_map(self) -> dict[str, Any]:
        return dict(yaml.load(self.source("configmap-run.yaml"), _LOADER))


def planning_notices(run: Run) -> tuple[str, ...]:
    """The run's notices, without those that matter only when it is installed."""
    return tuple(notice for notice in run.notices if notice not in run.install_notices)


def run_of(config_map: dict[str, Any], known: Known | None = None) -> Run:
    """The run in a release's `NAME-run` ConfigMap."""
    files = config_map["data"]
    if ALLOCATION_FILE in files:
        return resolve_json(files[ALLOCATION_FILE], known)
    return jsonform.load(Run, json.loads(files["run.json"]))  # an older release, whose chart resolved it


def render(request: Request, *, may_be_refused: bool = False) -> Rendered:
    """Raises InputError if the chart refuses the values, or if `resolve()` does and that is not allowed for."""
    first, *_ = render_all(request, may_be_refused=may_be_refused)
    if first.source("configmap-programme.yaml"):
        raise InputError(
            "these values have phases, and this command takes a single run; "
            "name one phase's values.yaml, or add --set phases=null"
        )
    return first


def render_whole(request: Request) -> Rendered:
    """All the objects of a programme, and so no one run."""
    return Rendered(helm.template(_from_here(request)))


def render_all(
    request: Request, *, may_be_refused: bool = False, known: Mapping[str, Known] | None = None
) -> list[Rendered]:
    """One for each phase of a programme, or else just the run. `known` is what its folders say, by a phase's name."""
    try:
        parts = phases_of(render_whole(request), known or {})
        if not may_be_refused:
            _require_accepted([each.run for each in parts])
            for each in (each for each in parts if each.run.plugin):  # `resolve()` does not see one in the Secret
                _require_accepted([replace(each.run, refusals=tuple(mistakes_in(each.plugin)))])
    except InputError as error:
        raise type(error)(f"{error}{_site_file_hint(str(error), request)}") from None
    return parts


def phases_of(whole: Rendered, known: Mapping[str, Known]) -> list[Rendered]:
    """Each has its own objects and those that all share."""
    if not whole.source("configmap-programme.yaml"):
        return [whole]
    names = yaml.load(whole.source("configmap-programme.yaml"), _LOADER)["data"]["phases"].split(",")
    documents = [(text, _PHASE_LABEL.search(text)) for text in re.split(r"(?m)^---\n", whole.text)]
    parts: dict[str, Rendered] = {}
    for name in names:
        part = Rendered("---\n".join(text for text, label in documents if not label or label[1] == name))
        found = known.get(name, Known())
        if found.settings is None and (parent := parts.get(part.run.phase.parent)) and part.run.checkpoint.load_from:
            found = replace(known_after(parent.run, parent.run.steps), sequences=found.sequences)
        parts[name] = part if found == Known() else Rendered(part.text, found)
    return list(parts.values())


def phase_request(request: Request, phase: Rendered) -> Request:
    """That phase of the request alone, as an ordinary run. It is for planning: its secrets are masked."""
    alone = Request(name=phase.run.name, namespace=request.namespace).with_values(phase.values)
    alone = alone.with_values({"embedded": phase.run.embedded, "artifacts.folder": phase.run.artifacts.folder or None})
    return with_known(alone, phase.known) if phase.known else alone


def with_known(request: Request, known: Known) -> Request:
    """So that the run resolves here as it will in its pods."""
    return request.with_values({"known": json.dumps(asdict(known))})


def in_phase(run: Run, text: str) -> str:
    return f"phase {run.phase.name}: {text}" if run.phase.name else text


def _require_accepted(runs: Sequence[Run]) -> None:
    refusals = [in_phase(run, text) for run in runs for text in run.refusals]
    if refusals:
        raise InputError(helm.listed(refusals))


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
    runs = [run for run in _resolved(Request(name="run"), documents, _RESOLVE_MANY) if run]
    _require_accepted(runs)
    return runs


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


def require_schema(request: Request) -> None:
    """For code that looks into values before the chart has seen them."""
    with tempfile.TemporaryDirectory(prefix="pilothouse-chart-") as folder:
        Path(folder, "Chart.yaml").write_text("{apiVersion: v2, name: given, version: 1.0.0}")
        for name in ("values.yaml", "values.schema.json"):
            shutil.copy(CHART / name, folder)
        helm.template(replace(request, name="given"), Path(folder))


def given_values(request: Request) -> dict[str, Any]:
    """All that the request sets, as one tree. Helm merges it, in a chart that has no values of its own."""
    with tempfile.TemporaryDirectory(prefix="pilothouse-chart-") as folder:
        Path(folder, "templates").mkdir()
        Path(folder, "Chart.yaml").write_text("{apiVersion: v2, name: given, version: 1.0.0}")
        Path(folder, "templates/given.yaml").write_text("given: {{ toJson .Values | b64enc }}")
        text = helm.template(request, Path(folder))
    return dict(json.loads(base64.b64decode(yaml.load(text, _LOADER)["given"])))
