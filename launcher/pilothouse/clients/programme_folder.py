"""Reading a programme's folder, in which phases/NAME/ is an ordinary run folder for each phase."""

import posixpath
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from pilothouse.clients.run_folder import MAX_RECORD_BYTES, RunFolder
from pilothouse.clients.storage import PARALLEL, Storage
from pilothouse.errors import InputError, PilothouseError
from pilothouse.yaml_files import parse_yaml
from pilothouse_pod.records.artifact_format import Start
from pilothouse_pod.spec.recipe import VALUES_FILE

PHASES = "phases"


@dataclass(frozen=True, kw_only=True)
class PhaseFolder:
    name: str
    parent: str
    folder: RunFolder  # it has no starts until the phase's first stage has begun
    newest: Start | None
    steps: int | None = None  # if its entry in the programme's values gives its length in those


@dataclass(frozen=True, kw_only=True)
class ProgrammeFolder:
    name: str
    storage: Storage
    phases: dict[str, PhaseFolder]  # in order, as the pod that started last knew them
    started_at: float  # when that pod did
    warnings: tuple[str, ...] = ()


def check_phase(phase: str, of: str, names: Collection[str]) -> None:
    """`phase` is what the user gave for --phase, if anything."""
    if phase and phase not in names:
        way_out = f"use one of {', '.join(names)}" if names else "it is not a programme, so leave that out"
        raise InputError(f"--phase {phase}: {of} has no such phase; {way_out}")


def open_folder(storage: Storage, *, only_first_pods: bool = False) -> RunFolder | ProgrammeFolder:
    """If both a run and a programme have used the folder, the one that did so last."""
    folder = RunFolder(storage, only_first_pods=only_first_pods)
    programme = open_programme(storage, only_first_pods=only_first_pods)
    is_newer = programme and (not folder.starts or folder.starts[-1].started_at < programme.started_at)
    return programme if programme and is_newer else folder


def open_programme(storage: Storage, *, only_first_pods: bool = False) -> ProgrammeFolder | None:
    """None if no phase has written to it."""

    def read(name: str) -> tuple[RunFolder, Start | None]:
        folder = RunFolder(storage.under(f"{PHASES}/{name}"), only_first_pods=only_first_pods)
        return folder, folder.first_start(reversed(folder.starts))

    present = [posixpath.basename(path) for path in storage.children(PHASES)[0]]
    with ThreadPoolExecutor(PARALLEL if storage.remote else 1) as pool:
        found = dict(zip(present, pool.map(read, present), strict=True))
    starts = [start for name, (_, start) in found.items() if start and start.run.phase.name == name]
    if not starts:
        return None
    last = max(starts, key=lambda start: start.started_at)
    names = [name for name in last.run.phase.names if name.replace("-", "").isalnum()] or [last.run.phase.name]
    entries, phases = _entries(storage), {}
    for before, name in zip(["", *names], names, strict=False):
        folder, start = found.get(name) or read(name)
        entry = entries.get(name, {})
        parent = start.run.phase.parent if start else str(entry.get("from") or before)
        steps = entry["training"].get("steps") if isinstance(entry.get("training"), dict) else None
        phases[name] = PhaseFolder(
            name=name, parent=parent, folder=folder, newest=start, steps=steps if isinstance(steps, int) else None
        )
    others = [name for name in found if name not in names and found[name][0].starts]
    return ProgrammeFolder(
        name=last.run.phase.programme,
        storage=storage,
        phases=phases,
        started_at=last.started_at,
        warnings=tuple(f"{PHASES}/{name} is no longer a phase of the programme, and is left out" for name in others),
    )


def _entries(storage: Storage) -> dict[str, dict[str, Any]]:
    """They only add to what is shown of a phase that has not begun, so a file that cannot be read has none."""
    try:
        values = parse_yaml(storage.read(VALUES_FILE, 0, MAX_RECORD_BYTES).decode(errors="replace"), VALUES_FILE)
    except PilothouseError:
        return {}
    listed = values.get("phases") if isinstance(values, dict) else None
    return (
        {str(each.get("name")): each for each in listed if isinstance(each, dict)} if isinstance(listed, list) else {}
    )
