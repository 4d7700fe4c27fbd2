"""Refusing a deployment that is not the run in its checkpoint folder, with digests of the files that it reads."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pilothouse_pod.checkpoints import resume_point
from pilothouse_pod.checkpoints.data_position import loaded_folder
from pilothouse_pod.checkpoints.store import newest_of_megatron
from pilothouse_pod.engines.stage_commands import data_folder
from pilothouse_pod.node.check import CheckContext, CheckResult
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import prepared
from pilothouse_pod.records.artifact_format import FATAL, FAULT, Failure
from pilothouse_pod.records.checkpoint_files import METADATA
from pilothouse_pod.records.corpus import prefixes
from pilothouse_pod.spec import identity
from pilothouse_pod.spec.engines import engine_of


def same_run(attempt: CheckContext) -> CheckResult | None:
    """In each stage that leads to training, so that the first to see a difference stops the run."""
    pod, run = attempt.pod, attempt.pod.run
    applies = run.checkpoint.folder and engine_of(run).checkpoints and not run.dry_run
    if pod.index or not applies or pod.stage.name == "export":
        return None
    try:
        store = resume_point.store_of(run)
        ledger = store.ledger()
        has_passed = ledger.release == pod.jobset_uid  # in an earlier attempt. A change since then was asked for
        if has_passed and ledger.revision == run.revision:
            return None
        attempt.inputs = identity.inputs_of(run) | _digests(pod)
        if has_passed or loaded_folder(run) != store.folder:
            return None
        as_long = dataclasses.replace(run, steps=identity.steps_when_finished(run, ledger))
        finished = resume_point.finished_step(store, ledger.seen_by(pod.jobset_uid), as_long) if as_long.steps else None
        found = identity.refusal(run, ledger, attempt.inputs, finished)
    except ValueError:  # later checks report damaged records
        return None
    except OSError as error:
        summary = "The run's record or its inputs cannot be read."
        return CheckResult(Failure(cause="storage_error", kind=FAULT, summary=summary, evidence=str(error)))
    if not found:
        return CheckResult()
    return CheckResult(Failure(cause="another_run", kind=FATAL, summary=found[0], advice=found[1]))


def _digests(pod: Pod) -> dict[str, str]:
    """One stays empty if its files are missing, which later checks report."""
    run = pod.run
    found = dict.fromkeys((identity.WEIGHT_FILES, identity.DATA_FILES, identity.VOCABULARY), "")
    if run.finetune.source.startswith("/"):
        folder = Path(run.finetune.source)
        found[identity.WEIGHT_FILES] = _sampled(sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")]))
    if run.phase.parent and pod.stage.trains:
        index = newest_of_megatron(Path(run.phase.parent_folder)) / METADATA
        found[identity.PARENT] = identity.as_parent(index.parent.name, _sampled_file(index)) if index.exists() else ""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        if run.data.paths:
            found[identity.DATA_FILES] = _sampled(f"{prefix}.bin" for prefix in prefixes(run.data.paths))
        elif run.data.own and pod.stage.trains:
            made = prepared.used_by(Path(data_folder(run)), pod.jobset_uid)
            if made:
                files = prepared.files_in(made.folder)
                counts = [(file.source, file.digest, sum(each.counts.tokens for each in file.pieces)) for file in files]
                found[identity.DATA_FILES] = identity.digest(sorted(counts))
                model = json.loads(Path(made.folder, prepared.TOKENIZER).read_bytes())["model"]
                found[identity.VOCABULARY] = identity.digest(model.get("vocab"))
    return found


def _sampled(files: Iterable[str | Path]) -> str:
    """From the size and a few blocks of each, since they may come to terabytes. A copy gives the same."""
    with ThreadPoolExecutor(32) as pool:
        digests = list(pool.map(_sampled_file, files))
    return identity.digest(digests) if digests else ""


def _sampled_file(path: str | Path) -> str:
    with open(path, "rb", buffering=0) as file:
        return identity.sample(os.fstat(file.fileno()).st_size, lambda at, count: os.pread(file.fileno(), count, at))
