"""Inputs that are missing or of the wrong kind. Megatron would start from random weights, or die once all is loaded."""

import dataclasses
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pilothouse_pod.checkpoints import megatron
from pilothouse_pod.checks.check import Attempt, Result
from pilothouse_pod.engines.blend import MIN_DOCUMENTS, blend_of
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.artifact_format import FATAL, FAULT, Failure
from pilothouse_pod.formats.corpus import prefixes, read_corpus
from pilothouse_pod.formats.run import Run
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.node.stages import missing_input


def weights(attempt: Attempt) -> Result | None:
    pod = attempt.pod
    return Result(check_weights(pod.run)) if pod.index == 0 and engine_of(pod.run).built_in else None


def data(attempt: Attempt) -> Result | None:
    return Result(measure_data(attempt.pod, attempt.say)) if attempt.pod.run.preset else None


def check_weights(run: Run) -> Failure | None:
    folder, other, pretrained = run.checkpoint.folder, run.checkpoint.load_from, run.checkpoint.pretrained
    if reason := missing_input(run):
        return _unusable(f"{reason}.")
    if other not in ("", folder) and not any(megatron.has_checkpoint(Path(p)) for p in (other, folder) if p):
        return _unusable(f"There is no checkpoint in {other}; correct training.checkpoint.loadFrom.")
    # Megatron tells its own format from FSDP's by this file.
    if run.tuning.fsdp and pretrained and (megatron.newest(Path(pretrained)) / "metadata.json").exists():
        return _unusable(f"FSDP cannot load {pretrained}, which no FSDP run wrote; choose a preset without FSDP.")
    return None


def measure_data(pod: Pod, say: Callable[[str], None]) -> Failure | None:
    """Every pod does this, and none may guess: the sizes decide the blend, on which all ranks must agree."""
    run = pod.run
    names = prefixes((*run.data.paths, *run.validation.paths))
    if not names or run.dry_run:
        return None
    try:
        with ThreadPoolExecutor(16) as pool:
            corpora = dict(zip(names, pool.map(read_corpus, names), strict=True))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError) as error:
        what = f"There is no {error.filename}" if isinstance(error, OSError) else str(error)
        key = "data" if any(prefix in what for prefix in prefixes(run.data.paths)) else "validation"
        return _unusable(f"{what}; correct training.{key}.paths, which names each .bin and .idx pair by its prefix.")
    except OSError as error:
        return Failure(cause="storage_error", kind=FAULT, summary="The data cannot be read.", evidence=str(error))
    pod.corpora_file.write_text(json.dumps({name: dataclasses.asdict(size) for name, size in corpora.items()}))
    blend = blend_of(run, corpora)
    if run.validation.interval and not blend.validates and any(key.startswith("validation.") for key in run.asked):
        return _unusable(f"{blend.note}; give it {MIN_DOCUMENTS} or more, or set training.validation.paths.")
    if blend.note and pod.index == 0:
        say(f"warning: {blend.note}")
    return None


def _unusable(summary: str) -> Failure:
    return Failure(cause="missing_input", kind=FATAL, summary=summary)
