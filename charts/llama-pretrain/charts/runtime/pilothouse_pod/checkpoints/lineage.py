"""Keeping a run's lineage in its checkpoint folder, and finding that of a checkpoint."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.checkpoints import adapter_base
from pilothouse_pod.checkpoints.store import CheckpointStore, newest_of_megatron, newest_of_nemo
from pilothouse_pod.engines.schedule import other_checkpoint
from pilothouse_pod.records import checkpoint_records, jsonform
from pilothouse_pod.records.checkpoint_records import Ledger
from pilothouse_pod.records.export_record import RECORD
from pilothouse_pod.records.lineage import (
    CHECKPOINT,
    ESTIMATED,
    IMPORTED,
    LINEAGE_FILE,
    RECORDED,
    DataSource,
    Lineage,
    Period,
)
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.records.whole_file import write_whole
from pilothouse_pod.spec.engines import convention_of
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.inputs import hub_folder
from pilothouse_pod.spec.run import SCHEDULE, WEIGHTS, Run, Span

_DATA = ("data.raw", "data.chat", "data.paths")
_NOT_OF_THE_MODEL = (
    *("mode", "platform", "image", "gpus", "sliceSize", "variant", "configSource", "microBatchSize", "profile"),
    *("model.", "checkpoint.", "validation.", "parallelism.", "network.", "tuning.", *_DATA),
)
_UNREADABLE = (FileNotFoundError, NotADirectoryError, PermissionError, ValueError, RecursionError)


def record(store: CheckpointStore, run: Run, ledger: Ledger, step: int, loaded: str = "") -> None:
    """As an attempt begins from its own checkpoint of `step`, or from none. `ledger` has the settings before it.

    A parent may save again before the trainer loads its newest checkpoint, so the trainer says which it `loaded`.
    """
    if step:
        lineage = _stored(store, run, ledger)
    else:
        lineage, step = _new(run, ledger, loaded)
    words = run.data.raw or run.data.chat or run.data.paths
    period = _period(run, settings(run), words, {*run.checkpoint.skip_steps, *ledger.skipped})
    earlier = (each for each in lineage.periods if each.after_step < step)
    periods = tuple(replace(each, settings=ledger.comparable(each.settings, period.settings)) for each in earlier)
    if not periods or replace(periods[-1], after_step=0) != period:
        periods += (replace(period, after_step=step),)
    lineage = _masked(run, replace(lineage, periods=periods))
    write_whole(store.own_folder(checkpoint_records.FOLDER) / LINEAGE_FILE, jsonform.dump(lineage))


def of_checkpoint(run: Run, checkpoint: Path) -> Lineage:
    """It may be of any run, or of none."""
    store, step = CheckpointStore(checkpoint.parent), convention_of(run).step_of(checkpoint.name)
    with contextlib.suppress(*_UNREADABLE):
        ledger = store.ledger()
        if step is not None and (ledger.settings or str(store.folder) == run.checkpoint.folder):
            return _masked(run, _stored(store, run, ledger).at(step))
    return _elsewhere(run, CHECKPOINT, str(checkpoint), step or 0)


def of_start(run: Run, base: str = "") -> Lineage:
    """Of the weights that the run starts from. An export of ours brings its lineage with it."""
    if run.checkpoint.pretrained:
        return of_checkpoint(run, _newest(run, base or run.checkpoint.pretrained))
    source = run.finetune.source
    found = _read(Path(source, RECORD)) if source.startswith("/") else None
    if not found:
        return _elsewhere(run, IMPORTED, source)
    return replace(found, location=found.location or located(run, source))


def located(run: Run, path: str) -> str:
    """A pod's path as a person would find it."""
    if run.data.hub and path.startswith(hub_folder(run, "")):
        return f"hf://datasets/{path.removeprefix(hub_folder(run, ''))}"
    mount = max((each for each in run.buckets if f"{path}/".startswith(f"{each}/")), key=len, default="")
    return run.buckets[mount] + path.removeprefix(mount) if mount and not run.embedded else path


def _new(run: Run, ledger: Ledger, loaded: str) -> tuple[Lineage, int]:
    """Of a run with no checkpoint yet, and the step that it goes on from."""
    lineage = Lineage(
        id=os.urandom(6).hex(),
        run=run.name,
        programme=run.phase.programme,
        phase=run.phase.name,
        location=located(run, run.checkpoint.folder),
        task=run.task,
        counted=RECORDED,
    )
    if run.checkpoint.load_from not in ("", run.checkpoint.folder):
        parent = of_checkpoint(run, _newest(run, loaded or other_checkpoint(run)))
        return replace(lineage, inherited=run.checkpoint.inherit or SCHEDULE).with_parents([parent]), parent.step
    if run.checkpoint.pretrained or run.finetune.source:
        parent = of_start(run, loaded or adapter_base.base_of(run, ledger))
        lineage = replace(lineage, inherited=WEIGHTS).with_parents([parent])
    return lineage, 0


def _stored(store: CheckpointStore, run: Run, ledger: Ledger) -> Lineage:
    """For a run that an earlier release began, it is pieced together from its last settings."""
    found = _read(store.folder / checkpoint_records.FOLDER / LINEAGE_FILE)
    if found:
        return found
    before, location = ledger.settings, located(run, str(store.folder))
    words = next((before[key].split() for key in _DATA if key in before), [])
    source, pretrained = ledger.inputs.get("weights"), ledger.inputs.get("checkpoint.pretrained")
    if str(store.folder) == run.checkpoint.folder:
        source, pretrained = run.finetune.source, run.checkpoint.pretrained
    parent = pretrained or source
    return Lineage(
        id=location,
        run=ledger.name,
        location=location,
        inherited=WEIGHTS if parent else "",
        task=before.get("task", ""),
        counted=ESTIMATED if before else "",
        periods=(_period(run, before, words, set(ledger.skipped)),),
    ).with_parents([_elsewhere(run, CHECKPOINT if pretrained else IMPORTED, parent)] if parent else [])


def _period(run: Run, flat: Mapping[str, str], words: Sequence[str], skipped: set[Span]) -> Period:
    data, weight = [], None
    for word in words:
        if word.replace(".", "", 1).isdecimal():
            weight = float(word)
        else:
            data.append(DataSource(name=located(run, word), weight=weight))
            weight = None
    return Period(
        tokens_per_step=int(flat.get("globalBatchSize", 0)) * int(flat.get("sequenceLength", 0)),
        skipped=tuple(sorted(skipped)),
        data=tuple(data),
        settings={key: value for key, value in flat.items() if not _is_left_out(key)},
    )


def _is_left_out(key: str) -> bool:
    return key in _NOT_OF_THE_MODEL or f"{key.partition('.')[0]}." in _NOT_OF_THE_MODEL


def _elsewhere(run: Run, kind: str, path: str, step: int = 0) -> Lineage:
    return _masked(run, Lineage(kind=kind, location=located(run, path), step=step))


def _newest(run: Run, folder: str) -> Path:
    return newest_of_megatron(Path(folder)) if convention_of(run).tracked else newest_of_nemo(folder) or Path(folder)


def _read(file: Path) -> Lineage | None:
    with contextlib.suppress(*_UNREADABLE):
        return jsonform.load(Lineage, json.loads(file.read_bytes()))
    return None


def _masked(run: Run, lineage: Lineage) -> Lineage:
    """An export is made to be handed on."""
    redactor = Redactor(os.environ, run.arguments, run.secret_env)
    return jsonform.load(Lineage, redactor.tree(json.loads(jsonform.dump(lineage))))
