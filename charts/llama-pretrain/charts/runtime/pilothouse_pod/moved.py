"""Import paths of earlier releases, for both packages. An old path gives the first of its modules, which finds any name
that it lacks in the others. Nothing in the project imports by an old path.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Old module -> the modules that hold its names now (with pod: in the pod's package), and OLD=NEW for a changed name.
MOVED = {
    "pilothouse": {
        "catalogue": "planning.catalogue",
        "deploy": "operate.deploy",
        "diagnosis.objects": "diagnosis.cluster_objects",
        "diagnosis.reading": "diagnosis.pod_logs",
        "diagnosis.times": "logs.times",
        "flags": "values.flags",
        "logfiles": "artifacts.logs files.logs files.text",
        "matrix.jsonfiles": "files.json_files",
        "matrix.sites": "matrix.venues Site=Venue ClusterSite=ClusterVenue LocalSite=LocalVenue",
        "operate.access_checks": "operate.doctor.access_checks",
        "operate.doctor": "operate.doctor.examination",
        "operate.installation": "operate.doctor.installation",
        "operate.needs": "operate.requirements",
        "operate.node_checks": "operate.doctor.node_checks",
        "operate.queue_checks": "operate.doctor.queue_checks",
        "operate.verdicts": "operate.headlines Verdict=Headline",
        "planning.feature_rules": "planning.rules.feature_rules",
        "planning.layers": "planning.cost.layers",
        "planning.memory": "planning.cost.memory",
        "planning.outlook": "planning.forecast",
        "planning.override_keys": "planning.rules.override_keys",
        "planning.size_rules": "planning.rules.size_rules",
        "planning.step_cost": "planning.cost.step_cost",
        "planning.suggestions": "planning.search.suggestions",
        "planning.throughput": "planning.cost.throughput",
        "published": "planning.cost.published",
        "rank_preview": "values.rank_preview",
        "recipes": "values.recipes",
        "rendering": "values.rendering",
        "report.fetching": "artifacts.fetching",
        "report.settings": "pod:formats.settings",
        "request": "values.inputs clients.request",
        "runfolder": "artifacts.runfolder",
        "tables": "values.tables",
        "textfiles": "files.text files.yaml_files",
    },
    "pilothouse_pod": {
        "artifact_format": "formats.artifact_format",
        "checkpoints": "checkpoints.megatron checkpoints.attempts checkpoints.resume formats.checkpoint_files",
        "environment": "node.environment",
        "exit_codes": "formats.exit_codes",
        "failures": "logs.failures",
        "figures": "speed.figures",
        "flops": "speed.flops",
        "hub": "node.hub",
        "jsonform": "formats.jsonform",
        "observer": "monitors.observer",
        "peers": "supervisor.peers supervisor.messages",
        "pod": "node.pod",
        "pod_log": "artifacts.pod_log",
        "preflight": "checks.hardware",
        "preparation": "checks.preparation checks.network",
        "processes": "node.processes",
        "publisher": "artifacts.publisher",
        "rank": "node.rank",
        "records": "artifacts.records",
        "redaction": "formats.redaction",
        "run": "formats.run",
        "signatures": "logs.signatures",
        "stacks": "node.stacks",
        "stages": "node.stages",
        "steps": "logs.steps",
        "summary": "artifacts.summary",
        "supervisor": "supervisor.loop supervisor.machine",
        "trainers.nemo2.folder": "checkpoints.nemo",
        "trainers.nemo2.words": "engines.nemo2_words",
        "verdict": "supervisor.verdict monitors.watchdog",
        "watchdog": "monitors.watchdog",
    },
}


def _homes(old: str) -> list[str]:
    package, _, name = old.partition(".")
    words = (word for word in MOVED.get(package, {}).get(name, "").split() if "=" not in word)
    return [word.replace("pod:", "pilothouse_pod.") if ":" in word else f"{package}.{word}" for word in words]


def names_of(old: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module that an old path gives."""
    package, _, module = old.partition(".")
    renamed = dict(word.split("=") for word in MOVED[package][module].split() if "=" in word)

    def find(name: str) -> Any:
        from importlib.util import find_spec

        # Python asks a package for a submodule's name before it imports one.
        if not name.startswith("__") and not (_homes(old)[0].startswith(f"{old}.") and find_spec(f"{old}.{name}")):
            for home in map(importlib.import_module, _homes(old)):
                if renamed.get(name, name) in vars(home):
                    return vars(home)[renamed.get(name, name)]
        raise AttributeError(f"module {old!r} has no attribute {name!r}")

    return find


class OldPaths:
    """A finder and loader for `sys.meta_path`, asked only when no file has the name."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if _homes(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = sys.modules[module.__name__] = importlib.import_module(_homes(module.__name__)[0])
        vars(home)["__getattr__"] = names_of(module.__name__)
