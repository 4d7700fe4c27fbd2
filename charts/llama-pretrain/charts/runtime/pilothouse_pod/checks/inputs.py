"""Inputs that are missing or of the wrong kind. Megatron would start from random weights, or die once all is loaded."""

import dataclasses
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pilothouse_pod.checkpoints import megatron, nemo
from pilothouse_pod.checkpoints.beginning import shelf_of
from pilothouse_pod.checkpoints.resume import no_such_step
from pilothouse_pod.checkpoints.shelf import Shelf, Stored
from pilothouse_pod.checks.check import Attempt, Result
from pilothouse_pod.engines.blend import MIN_DOCUMENTS, blend_of, epochs_of, repeats
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.engines.stage_commands import data_folder, with_own_data
from pilothouse_pod.formats import jsonform, prepared
from pilothouse_pod.formats.artifact_format import FATAL, FAULT, Failure
from pilothouse_pod.formats.checkpoint_files import TRACKER, Condition
from pilothouse_pod.formats.corpus import CutShortError, prefixes, read_corpus
from pilothouse_pod.formats.run import Run
from pilothouse_pod.formats.whole_file import write_whole
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.node.stages import missing_input


def weights(attempt: Attempt) -> Result | None:
    pod = attempt.pod
    return Result(check_weights(pod.run)) if pod.index == 0 and engine_of(pod.run).built_in else None


def data(attempt: Attempt) -> Result | None:
    pod = attempt.pod
    if not (pod.run.preset or pod.run.data.paths or pod.run.data.own):
        return None
    return Result(find_prepared(pod, attempt.say) or measure_data(pod, attempt.say))


def find_prepared(pod: Pod, say: Callable[[str], None]) -> Failure | None:
    run = pod.run
    if not run.data.own or run.dry_run:
        return None
    spec = Path(data_folder(run))
    pin = prepared.pin_file(spec, pod.jobset_uid)
    try:
        if not (made := prepared.named_in(pin) or prepared.named_in(spec / prepared.NEWEST)):
            return _unusable(f"{spec} holds no prepared data; unset training.finetune.prepared and .prepareData.")
        if pod.index == 0 and not pin.exists():  # the data stage ran in a release of its own
            write_whole(pin, Path(made.folder).name.encode())
    except OSError as error:
        return _unreadable(error)
    pod.prepared_file.write_bytes(jsonform.dump(made))
    for warning in repeats(run, made.epochs(run.steps * run.global_batch_size, run.sequence_length)) * (not pod.index):
        say(f"warning: {warning}")
    return None


def check_weights(run: Run) -> Failure | None:
    folder, other, pretrained = run.checkpoint.folder, run.checkpoint.load_from, run.checkpoint.pretrained
    if reason := missing_input(run):
        return _unusable(f"{reason}.")
    needed = other not in ("", folder) and not (folder and megatron.has_checkpoint(Path(folder)))
    if needed and (problem := _cannot_load(run)):
        return _unusable(f"{problem} Correct training.checkpoint.loadFrom.")
    # Megatron tells its own format from FSDP's by this file.
    if run.tuning.fsdp and pretrained and (megatron.newest(Path(pretrained)) / "metadata.json").exists():
        return _unusable(f"FSDP cannot load {pretrained}, which no FSDP run wrote; choose a preset without FSDP.")
    return None


def _cannot_load(run: Run) -> str:
    shelf = shelf_of(run, run.checkpoint.load_from)
    convention, path = shelf.convention, shelf.folder
    if run.checkpoint.step:
        return no_such_step(shelf, run.checkpoint.step, foreign=True)
    if (step := convention.step_of(path.name)) is not None:
        return no_such_step(Shelf(path.parent, convention), step, foreign=True)
    if convention.tracked and (step := shelf.tracked()) is not None:
        return no_such_step(shelf, step, foreign=True)
    if path.is_dir() and convention.is_in(os.listdir(path)):  # under another name
        condition, flaw = Stored(0, path, convention).finding
        return f"{path} cannot be loaded: {flaw}." if condition is Condition.DAMAGED else ""
    found = (path / TRACKER).exists() if convention.tracked else nemo.newest_checkpoint(str(path))
    return "" if found else f"There is no checkpoint in {path}."


def measure_data(pod: Pod, say: Callable[[str], None]) -> Failure | None:
    """Every pod does this, and none may guess: the sizes decide the blend, on which all ranks must agree."""
    run = with_own_data(pod.run, pod.site(look_for_checkpoint=False))
    names = prefixes((*run.data.paths, *run.validation.paths))
    if not names or run.dry_run:
        return None
    try:
        with ThreadPoolExecutor(16) as pool:
            corpora = dict(zip(names, pool.map(read_corpus, names), strict=True))
    except CutShortError as error:
        ours = run.data.raw and data_folder(run) in str(error)
        way_out = "delete its folder, so that the text is tokenised again" if ours else "copy it again"
        return _unusable(f"{error}; {way_out}.")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError) as error:
        what = f"There is no {error.filename}" if isinstance(error, OSError) else str(error)
        key = "data" if any(prefix in what for prefix in prefixes(run.data.paths)) else "validation"
        return _unusable(f"{what}; correct training.{key}.paths, which names each .bin and .idx pair by its prefix.")
    except OSError as error:
        return _unreadable(error)
    pod.corpora_file.write_text(json.dumps({name: dataclasses.asdict(size) for name, size in corpora.items()}))
    for warning in repeats(run, epochs_of(run, corpora)) if pod.index == 0 and not run.data.raw else ():
        say(f"warning: {warning}")
    if not engine_of(run).training_parts:  # it holds out tokens, and not documents
        return None
    blend = blend_of(run, corpora)
    if run.validation.interval and not blend.validates and any(key.startswith("validation.") for key in run.asked):
        return _unusable(f"{blend.note}; give it {MIN_DOCUMENTS} or more, or set training.validation.paths.")
    if blend.note and pod.index == 0:
        say(f"warning: {blend.note}")
    return None


def _unusable(summary: str) -> Failure:
    return Failure(cause="missing_input", kind=FATAL, summary=summary)


def _unreadable(error: OSError) -> Failure:
    return Failure(cause="storage_error", kind=FAULT, summary="The data cannot be read.", evidence=str(error))
