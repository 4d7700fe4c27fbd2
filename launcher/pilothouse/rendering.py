"""Rendering a request with Helm, and reading the result."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from pilothouse.clients import helm
from pilothouse.request import Request
from pilothouse_pod import jsonform
from pilothouse_pod.run import Run

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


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
        return dict(self.jobset["spec"]["replicatedJobs"][-1]["template"]["spec"]["template"])

    def source(self, template: str) -> str:
        """The text that one template gave."""
        documents = re.split(r"(?m)^---\n", self.text)
        return next(text for text in documents if text.partition("\n")[0].endswith(f"/templates/{template}"))

    @functools.cached_property
    def run(self) -> Run:
        return run_of(yaml.load(self.source("configmap-run.yaml"), _LOADER))


def run_of(config_map: dict[str, Any]) -> Run:
    """The run in a release's `NAME-run` ConfigMap."""
    return jsonform.load(Run, json.loads(config_map["data"]["run.json"]))


def render(request: Request) -> Rendered:
    """Raises InputError with the chart's own message if it refuses the values."""
    return Rendered(helm.template(request))
