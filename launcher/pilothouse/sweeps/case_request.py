"""From a case to the request that runs it."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.sweeps.cases import Case, Matrix
from pilothouse.sweeps.criteria import NONDETERMINISTIC, UPSTREAM_KEYS, whole_number
from pilothouse.sweeps.keys import LABELS, SIZE_KEYS, flatten, is_check, is_setting, setting_names
from pilothouse.text import at_home
from pilothouse.values.recipes import DEFAULT_PLATFORM, release_name, request_for
from pilothouse.values.site import read_site
from pilothouse.values.tables import platform_name
from pilothouse.yaml_files import parse_yaml
from pilothouse_pod.records.formatting import did_you_mean

MAX_RELEASE_CHARACTERS = 40  # leaves room in a pod's name for the stage and a five-digit index
_DIGEST_CHARACTERS = 10


def release_of(matrix: str, case: str, phase: str = "") -> str:
    """A legal name that depends on nothing but its arguments. The digest keeps shortened names apart."""
    digest = hashlib.sha256(f"{matrix}\0{case}".encode(errors="replace")).hexdigest()[:_DIGEST_CHARACTERS]
    tail = f"-{digest}" + (f"-{phase}" if phase else "")
    return release_name(case)[: MAX_RELEASE_CHARACTERS - len(tail)].rstrip("-") + tail


def request_of(matrix: Matrix, case: Case, overlay: Request, local: bool) -> Request:
    """The recipe, then the case's values, then `overlay`, which holds what the command line set."""
    values = {key: value for key, value in case.values.items() if is_setting(key) and not is_check(key)}
    from_command_line = dict(_settings_of(overlay))
    _refuse_ignored_keys(case, values, from_command_line)
    platform = from_command_line.get("platform") or values.get("platform")
    if case.recipe:
        recipe = _recipe_path(case.recipe, matrix.path.parent)
        base = request_for(recipe, str(platform) if platform else None, "local" if local else DEFAULT_PLATFORM)
        defaults = _size_values(case, values, per_node=False)
    else:
        base = Request(name="")
        if not platform:
            platform = "local" if local else (read_site().platform or DEFAULT_PLATFORM)
        platform = platform_name(str(platform))
        defaults = {"platform": platform, **_size_values(case, values, per_node=platform == "local")}
        values |= {"training.engine": "custom", "workload_launcher": f"{case.script}\n"}
    request = base.with_values(defaults).with_values(values)
    documents = (*request.documents, *overlay.documents)
    return dataclasses.replace(overlay, name=release_of(matrix.path.stem, case.name), documents=documents)


def nodes_of(case: Case) -> int | None:
    return None if case.values.get("nodes") is None else whole_number("nodes", case.values["nodes"])


def _size_values(case: Case, values: dict[str, Any], per_node: bool) -> dict[str, Any]:
    """The chart's values for `nodes`, `gpus` and `time_limit`. As in Megatron-LM, `gpus` is for each node."""
    size: dict[str, Any] = {}
    nodes, gpus = nodes_of(case), case.values.get("gpus")
    if gpus is not None:
        size["workload.gpus"] = (nodes or 1) * whole_number("gpus", gpus)
        if per_node:
            size["workload.gpusPerNode"] = whole_number("gpus", gpus)
    elif nodes and "workload.gpus" not in values:
        raise InputError(f"nodes={nodes} needs gpus, the number on each node; add it")
    elif case.script and "workload.gpus" not in values:
        size["workload.gpus"] = 1  # the chart's default is the headline run's 256
    if case.values.get("time_limit") is not None:
        size["workload.timeLimit"] = case.values["time_limit"]
    for key, short in (("workload.gpus", "gpus"), ("workload.timeLimit", "time_limit")):
        if key in values and key in size and short not in case.referenced:
            raise InputError(f"{short} and {key} set the same value; keep one")
    return size


def _recipe_path(recipe: str, folder: Path) -> str:
    is_file = "/" in recipe or recipe == "-" or recipe.lower().endswith((".yaml", ".yml", ".json"))
    return str(folder.resolve() / at_home(recipe)) if is_file else recipe


def _settings_of(request: Request) -> Iterator[tuple[str, Any]]:
    for text in request.documents:
        yield from flatten({str(key): value for key, value in (parse_yaml(text, "values") or {}).items()})
    for item in (*request.sets, *request.set_strings):
        yield from re.findall(r"(?:^|(?<!\\),)([\w.]+)(?:\[[^=,]*)?=([^,]*)", item)
    yield from request.set_files


def _refuse_ignored_keys(case: Case, values: dict[str, Any], from_command_line: dict[str, Any]) -> None:
    swept = set(case.swept)
    if swept & {"nodes", "gpus"}:
        swept.add("workload.gpus")
    set_twice = swept & from_command_line.keys()
    if set_twice:
        raise InputError(
            f"the command line sets {min(set_twice)}, which products sweeps; choose a value with --filter instead"
        )
    for key in values:
        parent = next((other for other in values if key.startswith(f"{other}.")), None)
        if parent:
            raise InputError(f"{parent} and {key} are both set, and one would replace the other; keep one")
    if case.script:
        # Megatron-LM's files have keys for NVIDIA's own runner, so a script's case may have any variable.
        for key in ("training.engine", "workload_launcher"):
            if {**values, **from_command_line}.get(key, "custom") != "custom":
                raise InputError(f"{key} is set, but a script is the launcher of the custom engine; remove it")
        return
    used = {"recipe", "script", NONDETERMINISTIC, *SIZE_KEYS, *LABELS, *UPSTREAM_KEYS, *case.referenced}
    for key in case.values:
        if not is_setting(key) and key not in used:
            hint = did_you_mean(key, setting_names(), most=1) or f"mention it as {{{key}}}, or remove it"
            raise InputError(f"{key} is no value of the chart and no template uses it, so it has no effect; {hint}")
