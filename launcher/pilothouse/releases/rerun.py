"""Finding an earlier run's values, for `rerun` and `branch`, and giving a rerun its own folders."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pilothouse.clients import helm
from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import POD, dig
from pilothouse.clients.programme_folder import PHASES, open_programme
from pilothouse.clients.request import Request, Target
from pilothouse.clients.run_folder import PODS, RunFolder
from pilothouse.clients.storage import NotFoundError, Storage, open_storage
from pilothouse.errors import InputError, PilothouseError
from pilothouse.releases.driver import MAX_RELEASE_NAME, users_values
from pilothouse.status.snapshot import (
    INDEX,
    JOBSET_NAME,
    NoSuchRun,
    location_of,
    looking_up,
    names_a_release,
    read_phase_names,
    read_run,
)
from pilothouse.text import MAX_FILE_BYTES, decoded
from pilothouse.values.inputs import checked_values
from pilothouse.values.origins import leaves
from pilothouse.values.rendering import given_values, render_all
from pilothouse.yaml_files import parse_yaml
from pilothouse_keeper.objects import image_id
from pilothouse_pod.records.redaction import MASK
from pilothouse_pod.spec.recipe import LEFT_OUT, VALUES_FILE, Tree, pinned
from pilothouse_pod.spec.run import Run

_TIME_SUFFIX = r"-\d{4}-\d{6}$"
_FOLDER_KEYS = {
    "artifacts": "artifacts.folder",
    "checkpoint": "training.checkpoint.folder",
    "export": "training.export.folder",
}


@dataclass(frozen=True, kw_only=True)
class EarlierRun:
    run: Run
    values: Request
    location: str = ""  # of the folder that it was read from, if any
    missing_secrets: str = ""  # the names of those that it had, and that were not stored


def find(name_or_folder: str, target: Target) -> EarlierRun:
    """Prefers the release's values, which still have its tokens. Otherwise it reads the artifact folder."""
    if names_a_release(name_or_folder):
        name = name_or_folder
        with looking_up(name, target) as cluster:
            run = read_run(cluster, name)
            if not run:
                raise NoSuchRun(name, cluster.namespace)
            target = dataclasses.replace(target, namespace=cluster.namespace)
            if len(name) <= MAX_RELEASE_NAME and helm.exists(name, target):
                values = users_values(helm.values_of(name, target))
                return EarlierRun(run=run, values=_values_of_release(cluster, run, values))
            if run.phase.name and helm.exists(run.phase.programme, target):
                phases = _phases_of_release(cluster, run.phase.programme, target)
                return next(each for each in phases if each.run.name == name)
    return _from_folder(location_of(name_or_folder, target))


def find_whole(name_or_folder: str, target: Target) -> EarlierRun:
    """A run, or a programme as `whole_of` shows it."""
    phases = find_phases(name_or_folder, target)
    if not phases:
        earlier = find(name_or_folder, target)
        if earlier.run.phase.name:
            raise InputError(
                f"{name_or_folder} is one phase; rerun its programme, {earlier.run.phase.programme}, "
                "or start from one of its checkpoints with `pilothouse branch`"
            )
        return earlier
    run = whole_of(phases[-1].run)
    if names_a_release(name_or_folder):
        values = users_values(helm.values_of(run.name, dataclasses.replace(target, namespace=run.namespace)))
        return EarlierRun(run=run, values=Request(name=run.name).with_values(values))
    storage = open_storage(name_or_folder)
    return _with_stored_values(run, storage, storage.read(VALUES_FILE, 0, MAX_FILE_BYTES + 1), "a phase's folder")


def whole_of(run: Run) -> Run:
    """A programme's last phase, with the programme's name and folder. Any other run stays as it is."""
    if not run.phase.name:
        return run
    artifacts = dataclasses.replace(run.artifacts, folder=run.phase.folder, url=run.phase.url)
    return dataclasses.replace(run, name=run.phase.programme, artifacts=artifacts)


def find_phases(name_or_folder: str, target: Target) -> list[EarlierRun]:
    """Of a programme, each as an ordinary run; from a folder, those that have begun. Empty for any other run."""
    if not names_a_release(name_or_folder):
        programme = open_programme(open_storage(name_or_folder), only_first_pods=True)
        folders = [phase.folder for phase in programme.phases.values()] if programme else []
        return [_from_folder(folder.storage.location) for folder in folders if folder.starts]
    with looking_up(name_or_folder, target) as cluster:
        if not read_phase_names(cluster, name_or_folder):
            return []
        target = dataclasses.replace(target, namespace=cluster.namespace)
        if not helm.exists(name_or_folder, target):
            raise InputError(f"{name_or_folder} was not installed with Helm; give its artifact folder")
        return _phases_of_release(cluster, name_or_folder, target)


def _phases_of_release(cluster: Cluster, name: str, target: Target) -> list[EarlierRun]:
    whole = users_values(helm.values_of(name, target))
    entries = {entry["name"]: entry for entry in whole["phases"]}
    found = []
    for phase in render_all(Request(name=name, namespace=cluster.namespace).with_values(whole), may_be_refused=True):
        values = _with_secrets(phase.values, whole, entries[phase.run.phase.name])
        found.append(EarlierRun(run=phase.run, values=_values_of_release(cluster, phase.run, values)))
    return found


def _with_secrets(of_phase: Tree, whole: Tree, entry: Tree) -> Tree:
    """A phase's variables and arguments are those of the top level, and then those of its entry."""
    joined = {
        key: [item for level in (whole, entry) for item in dig(level, "workload", key) or ()]
        for key in ("envs", "arguments")
    }
    for source in ({"workload": joined}, entry, whole):
        of_phase = _unmasked(of_phase, source)
    return of_phase


def _unmasked(masked: Any, source: Any) -> Any:
    """With each text that holds a masked secret taken from the same place in `source`."""
    if isinstance(masked, dict) and isinstance(source, dict):
        return {key: _unmasked(value, source.get(key)) for key, value in masked.items()}
    if isinstance(masked, list) and isinstance(source, list):
        return [*map(_unmasked, masked, source), *masked[len(source) :]]
    return source if isinstance(masked, str) and MASK in masked and source else masked


def _values_of_release(cluster: Cluster, run: Run, values: Tree) -> Request:
    """With the image pinned, and without the values that apply to that one release, as in the chart's _recipe.tpl."""
    pods = cluster.items(POD, labels=f"{JOBSET_NAME}={run.name},{INDEX}=0")
    pulled_image = next(filter(None, map(image_id, pods)), "")
    overrides: dict[str, object] = {"workload.image": pinned(run.image, pulled_image)}
    if "finetune.prepared" in run.asked:
        overrides["training.finetune.prepared"] = None
    if run.checkpoint.step and (run.checkpoint.rollback_id or not run.checkpoint.load_from):
        overrides |= {"training.checkpoint.step": None, "training.checkpoint.rollbackId": None}
    return Request(name=run.name).with_values(values).with_values(overrides)


def _from_folder(location: str) -> EarlierRun:
    folder = RunFolder.open(location, only_first_pods=True)
    for start in reversed(folder.starts):
        attempts_copy = folder.files(start).get(VALUES_FILE)
        record = folder.start(start) if attempts_copy else None
        if not (attempts_copy and record):
            continue
        try:  # the copy at the top of the folder is the one that people edit
            data = folder.storage.read(VALUES_FILE, 0, MAX_FILE_BYTES + 1)
        except NotFoundError:
            data = folder.storage.read(attempts_copy.path, 0, MAX_FILE_BYTES + 1)
        return _with_stored_values(record.run, folder.storage, data, start.folder)
    if not folder.starts:
        raise InputError(f"{location} holds no run; `pilothouse artifacts` lists the runs under a folder")
    raise InputError(
        f"{location} keeps no {VALUES_FILE}, as its run is from an earlier release of Pilothouse or had over 200,000 "
        "bytes of values; give the release's name, or deploy its recipe again"
    )


def _with_stored_values(run: Run, storage: Storage, data: bytes, other_copy: str) -> EarlierRun:
    source = storage.url(VALUES_FILE)
    text = decoded(data, source)
    if not parse_yaml(checked_values(text, source), source):
        raise InputError(f"{source} holds no values; put back the copy in {other_copy}")
    left_out = re.search(f"(?m)^{LEFT_OUT}(.*)", text)
    values = Request(name=run.name, documents=(text,))
    return EarlierRun(
        run=run, values=values, location=storage.location, missing_secrets=left_out[1] if left_out else ""
    )


def new_name(earlier: Run) -> str:
    return _with_time(re.sub(_TIME_SUFFIX, "", earlier.name)[:26].rstrip("-"))


def request_for(earlier: EarlierRun, asked: Request, name: str, placed: Callable[[Request], Request]) -> Request:
    """In place of each folder that it would share with the earlier run, the new run gets one beside it.

    `placed` adds what a local run is given.
    """

    def run_of(request: Request) -> Run:
        return whole_of(render_all(placed(request))[-1].run)

    request = dataclasses.replace(asked.over(earlier.values), name=name, site="")
    require_unmasked(request)
    for phase in given_values(request).get("phases") or () if earlier.run.phase.name else ():
        if keys := [key for key, value in leaves(phase) if value and key in _FOLDER_KEYS.values()]:
            raise InputError(
                f"the phase {phase['name']} sets its own {keys[0]}, which a rerun would write to as well; "
                f"change that in a copy of {VALUES_FILE}, and deploy it"
            )
    suffix = name if re.search(_TIME_SUFFIX, name) else _with_time(name)
    for part, key in _FOLDER_KEYS.items():
        old_folder = getattr(earlier.run, part).folder
        if old_folder and _same_folder(earlier.run, run_of(request), part):
            request = request.with_values({key: f"{old_folder.rstrip('/')}-{suffix}"})
            if _same_folder(earlier.run, run_of(request), part):
                raise InputError(f"the new run would also write to {old_folder}; change the value that sets it")
    url = run_of(request).artifacts.url
    if url and holds_a_run(url):
        raise InputError(f"{url} holds a run already, which this one would continue; choose another --name")
    return request


def require_unmasked(request: Request) -> None:
    for key, value in leaves(given_values(request)):
        if MASK in str(value):
            raise InputError(
                f"{key} was stored with {MASK} in place of a secret; give it again with --set or --set-file, "
                f"or edit a copy of {VALUES_FILE} and deploy it"
            )


def warnings(earlier: EarlierRun, new: Request) -> Iterator[str]:
    if earlier.missing_secrets:
        yield f"its secrets were not stored, so give them again if it needs them: {earlier.missing_secrets}"
    old_keys = {key for key, _ in leaves(given_values(earlier.values))}
    new_keys = {key for key, _ in leaves(given_values(new))}
    lost = ", ".join(sorted(key for key in old_keys - new_keys if key.endswith("]")))
    if lost:
        count = sum(key.startswith("workload.envs[") for key in old_keys)
        yield f"your list replaces the run's, which had {lost}; to add to it, set workload.envs[{count}]"


def _with_time(name: str) -> str:
    return f"{name}-{time.strftime('%m%d-%H%M%S')}"


def _same_folder(old: Run, new: Run, part: str) -> bool:
    """The same path in the pods is another folder if another bucket is mounted there."""

    def place(run: Run) -> tuple[str, str]:
        settings = getattr(run, part)
        return settings.folder, getattr(settings, "url", run.artifacts.url)

    return place(old) == place(new)


def holds_a_run(url: str) -> bool:
    with contextlib.suppress(PilothouseError):  # the pods may have rights that this machine lacks
        return any(open_storage(url).children(folder)[0] for folder in (PODS, PHASES))
    return False
