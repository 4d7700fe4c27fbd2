"""Helm: finding it, rendering the chart, rewording its refusals, and installing releases through pyhelm3."""

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pilothouse.clients import conda
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse.paths import CHART, tools_folder
from pilothouse_pod.records.formatting import did_you_mean

PACKAGE = "kubernetes-helm=4.2"
OLDEST = (3, 14)
_NEEDS_LAYOUT = " [needs-layout]"  # the code at the end of that refusal, in _borrowing.tpl
_NEEDS_REPLACE = "[needs-replace]"  # likewise, in _upgrade.tpl


# Helm 4 writes "- at '/a/b': PROBLEM" and Helm 3.15 "- a.b: PROBLEM".
_SCHEMA_LINE = re.compile(r"^- (?:at '(?P<pointer>[^']*)'|(?P<dotted>\S+)): (?P<problem>.*)$", re.MULTILINE)
_UNKNOWN = re.compile(r"[Aa]dditional propert(?:y|ies) (.*?) (?:is )?not allowed")


@functools.cache
def executable() -> str:
    """$PILOTHOUSE_HELM, else the Helm on PATH if it is new enough, else our own copy, fetched on first use."""
    if chosen := os.environ.get("PILOTHOUSE_HELM"):
        if not shutil.which(chosen):
            raise InputError(f"PILOTHOUSE_HELM={chosen} is not a program; correct it or unset it")
        return chosen
    home = tools_folder()
    found = shutil.which("helm")
    if found and (Path(found).is_relative_to(home) or _version(found) >= OLDEST):
        return found
    return str(conda.fetch(PACKAGE, home / "helm", "helm"))


def _version(program: str) -> tuple[int, ...]:
    try:
        output = subprocess.run([program, "version", "--short"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    match = re.search(r"v(\d+)\.(\d+)", output)
    return (int(match[1]), int(match[2])) if match else ()


@contextlib.contextmanager
def _values_arguments(request: Request) -> Iterator[list[str]]:
    # Files in a private folder keep tokens off Helm's command line.
    with tempfile.TemporaryDirectory(prefix="pilothouse-values-") as folder:

        def file(name: str, text: str) -> Path:
            path = Path(folder, name)
            path.write_text(text, encoding="utf-8", errors="surrogateescape")
            return path

        yield [
            *(f"--values={file(f'values-{i}.yaml', text)}" for i, text in enumerate(request.files)),
            *(f"--set={item}" for item in request.sets),
            *(f"--set-string={item}" for item in request.set_strings),
            *(f"--set-file={key}={file(f'file-{i}', text)}" for i, (key, text) in enumerate(request.set_files)),
        ]


def template(request: Request, chart: Path = CHART) -> str:
    # Called directly: pyhelm3 returns parsed objects and not Helm's text, and importing it triples the time.
    with _values_arguments(request) as values:
        namespace = [f"--namespace={request.namespace}"] if request.namespace else []
        command = [executable(), "template", *namespace, *values, "--", request.name, str(chart)]
        result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        refusal = explain_refusal(result.stderr.decode(errors="replace"))
        if _NEEDS_LAYOUT in refusal:
            raise NeedsLayout(refusal.replace(_NEEDS_LAYOUT, ""))
        raise InputError(refusal)
    return result.stdout.decode(errors="replace")


class HelmError(PilothouseError):
    pass


class NameInUse(InputError):
    pass


class NeedsReplace(HelmError):
    """The chart has refused an upgrade, before Helm stored a revision."""


class NeedsLayout(InputError):
    """The run has no preset, and the user gave no parallel sizes."""


def _run(target: Target, *arguments: str) -> str:
    import asyncio
    import logging

    import pyhelm3

    logging.getLogger("pyhelm3").disabled = logging.getLogger("pyhelm3.command").disabled = True
    # pyhelm3's Client takes no --set and upgrades a name in use, so we go through its Command.
    command = pyhelm3.Command(executable=executable(), kubeconfig=target.kubeconfig, kubecontext=target.context)
    namespace = [f"--namespace={target.namespace}"] if target.namespace else []
    try:
        return str(_uninterrupted(lambda: asyncio.run(command.run([*arguments, *namespace]))).decode())
    except pyhelm3.Error as error:
        lines = [line for line in error.stderr.decode(errors="replace").splitlines() if not line.startswith("level=")]
        raise HelmError("Helm: " + " ".join(" ".join(lines).split()).removeprefix("Error: ")) from error


def _uninterrupted(work: Callable[[], Any]) -> Any:
    """Hold back Ctrl-C until `work` ends. A Helm that was left running would go on installing what we then remove."""
    from concurrent.futures import ThreadPoolExecutor, wait

    future = ThreadPoolExecutor(1).submit(work)
    interrupted = False
    while not future.done():
        try:
            wait([future])
        except KeyboardInterrupt:
            interrupted = True
    if interrupted:
        raise KeyboardInterrupt
    return future.result()


def install(request: Request, target: Target) -> None:
    """Install a new release. Raises NameInUse for a name that is taken; after any other failure nothing is left."""
    refuse_if_taken(request.name, target)
    try:
        with _values_arguments(request) as values:
            _run(target, "install", request.name, str(CHART), *values)
    except (HelmError, KeyboardInterrupt) as error:
        if re.search("cannot re-?use a name|release: already exists", str(error)):
            raise _name_in_use(request.name) from error
        with contextlib.suppress(HelmError):
            uninstall(request.name, target)
        if re.search(r'Secret "sh\.helm\.release.* Too long', str(error)):
            raise InputError(
                "the release is larger than the 1 MiB that Helm can store; "
                "put the large files of --set-file on a mount instead"
            ) from error
        raise


def upgrade(request: Request, target: Target, *options: str) -> None:
    """Gives the release exactly these values."""
    try:
        with _values_arguments(request) as values:
            _run(target, "upgrade", request.name, str(CHART), "--reset-values", *options, *values)
    except HelmError as error:
        if _NEEDS_REPLACE in str(error):
            raise NeedsReplace(str(error)) from error
        raise


def can_upgrade(request: Request, target: Target) -> bool:
    """Asks the chart, which compares the values with what is in the cluster. Changes nothing."""
    statuses = [entry["status"] for entry in _history(request.name, target)]
    if "deployed" not in statuses or statuses[-1] not in ("deployed", "failed"):  # a Helm that was killed
        return False
    try:
        upgrade(request, target, "--dry-run=server")
    except NeedsReplace:
        return False
    return True


def is_settled(name: str, target: Target) -> bool:
    """False after an upgrade that failed or was killed, and so may have changed some objects."""
    return bool(_history(name, target)[-1]["status"] == "deployed")


def refuse_if_taken(name: str, target: Target) -> None:
    if exists(name, target):
        raise _name_in_use(name)


def _name_in_use(name: str) -> NameInUse:
    return NameInUse(
        f"the name {name} is in use; choose another with --name, or run `pilothouse delete {name}`. "
        f"To change that run, use `pilothouse update {name}`"
    )


def exists(name: str, target: Target) -> bool:
    try:
        _run(target, "history", name, "--max=1")
    except HelmError as error:
        if "release: not found" in str(error):
            return False
        raise
    return True


def values_of(name: str, target: Target) -> dict[str, Any]:
    """The values that were given to the revision that runs. Those of a later one, which failed, never ran."""
    history = _history(name, target)
    deployed = [entry for entry in history if entry["status"] == "deployed"]
    revision = (deployed or history)[-1]["revision"]
    return json.loads(_run(target, "get", "values", name, f"--revision={revision}", "--output=json")) or {}


def _history(name: str, target: Target) -> list[dict[str, Any]]:
    """Oldest first. Helm never prunes the deployed revision."""
    return list(json.loads(_run(target, "history", name, "--max=10000", "--output=json")))


def uninstall(name: str, target: Target) -> None:
    """Remove a release, if there is one."""
    _run(target, "uninstall", name, "--ignore-not-found")


def explain_refusal(stderr: str) -> str:
    text = stderr.split("\nUse --debug flag")[0].strip()
    if "execution error at" in text and "\n- " in text:
        problems = text.split("\n- ")[1:]
    elif "specifications of the schema" in text:
        problems = [problem for match in _SCHEMA_LINE.finditer(text) for problem in _schema_problems(match)]
    else:
        problems = []
    if not problems:
        return " ".join(text.split("Error: ", 1)[-1].split())
    return listed(problems)


def listed(problems: Sequence[str]) -> str:
    return problems[0] if len(problems) == 1 else f"{len(problems)} problems:\n- " + "\n- ".join(problems)


def _schema_problems(match: re.Match[str]) -> Iterator[str]:
    dotted = match["dotted"] or match["pointer"].strip("/").replace("/", ".")
    path = re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", dotted.replace("(root)", ""))
    if unknown := _UNKNOWN.search(match["problem"]):
        for name in unknown[1].split(", "):
            key = ".".join(filter(None, (path, name.strip("'"))))
            yield no_such_value(key)
    else:
        key = path.split("[")[0]
        title = _titles().get(key)
        yield f"{path}: {match['problem']}" + (f"; {key} takes {title}" if title else "")


def no_such_value(key: str, also: tuple[str, ...] = ()) -> str:
    hidden: tuple[str, ...] = () if key.startswith("site.") else ("site", "resolver", "runtime", "global")
    if "eval" not in key:  # a stray `gpus` or `queue` is meant for the training
        hidden += ("evaluator.",)
    offered = [name for name in (*_titles(), *also) if not name.startswith(hidden)]
    hint = did_you_mean(re.sub(r"\[\d+\]", "[]", key), offered) or "docs/reference/values.md lists them"
    return f"{key} is not a value of this chart; {hint}"


def unknown_keys(values: dict[Any, Any], schema: dict[str, Any] | None = None, prefix: str = "") -> Iterator[str]:
    known = (schema or _schema())["properties"]
    for key, value in values.items():
        if key not in known:
            yield f"{prefix}{key}"
        elif isinstance(value, dict) and "properties" in known[key]:
            yield from unknown_keys(value, known[key], f"{prefix}{key}.")


@functools.cache
def _schema() -> dict[str, Any]:
    return dict(json.loads((CHART / "values.schema.json").read_text()))


@functools.cache
def _titles() -> dict[str, str]:
    """Every key of the schema, and what it takes."""

    def walk(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
        for name, child in node.get("properties", {}).items():
            if "type" in child or "enum" in child:
                yield prefix + name, child.get("title", "a map" if "properties" in child else "")
                yield from walk(child, f"{prefix}{name}.")
                yield from walk(child.get("items", {}), f"{prefix}{name}[].")

    return dict(walk(_schema(), ""))
