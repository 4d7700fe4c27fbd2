"""Checks of what the ranks will read: weights, data, Hugging Face's files and rank 0's address.

Without them Megatron would start from random weights, or fail only after a long start-up.
"""

import contextlib
import dataclasses
import json
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pilothouse_pod.checkpoints import data_position
from pilothouse_pod.checkpoints.resume import no_such_step
from pilothouse_pod.checkpoints.resume_point import store_of
from pilothouse_pod.checkpoints.store import CheckpointStore, Stored, has_checkpoint, newest_of_megatron, newest_of_nemo
from pilothouse_pod.engines.blend import MIN_DOCUMENTS, blend_of, epochs_of, repeats
from pilothouse_pod.engines.stage_commands import data_folder, with_own_data
from pilothouse_pod.node import hub
from pilothouse_pod.node.check import CheckContext, CheckResult
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import jsonform, prepared
from pilothouse_pod.records.artifact_format import FATAL, FAULT, Failure
from pilothouse_pod.records.checkpoint_files import MEGATRON, SUMS_FILE, TRACKER, Condition
from pilothouse_pod.records.corpus import CutShortError, prefixes, read_corpus
from pilothouse_pod.records.whole_file import write_whole
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import MEGATRON_ORDER, STREAM, WEIGHTS, Run
from pilothouse_pod.stages.preparation import missing_input

_PARTS_CHECKED = 256


def weights(attempt: CheckContext) -> CheckResult | None:
    pod = attempt.pod
    return CheckResult(check_weights(pod.run)) if pod.index == 0 and engine_of(pod.run).built_in else None


def data(attempt: CheckContext) -> CheckResult | None:
    pod = attempt.pod
    if not (pod.run.preset or pod.run.data.paths or pod.run.data.own):
        return None
    return CheckResult(find_prepared(pod, attempt.say) or measure_data(pod, attempt.say))


def _stream_and_resume(run: Run) -> tuple[bool, bool]:
    """Whether the run reads a stream, and whether it goes on from a checkpoint."""
    with contextlib.suppress(OSError, ValueError):  # the check of the checkpoint folder reports these
        resumes = run.checkpoint.inherit == WEIGHTS or data_position.loaded_folder(run) is not None
        return data_position.order_of(run) == STREAM, resumes
    return False, False


def find_prepared(pod: Pod, say: Callable[[str], None]) -> Failure | None:
    run = pod.run
    if not run.data.own or run.dry_run:
        return None
    spec = Path(data_folder(run))
    pin = prepared.pin_file(spec, pod.jobset_uid)
    streams, resumes = _stream_and_resume(run)
    try:
        made = prepared.used_by(spec, pod.jobset_uid)
        if not made:
            return _unusable(f"{spec} holds no prepared data; unset training.finetune.prepared and .prepareData.")
        if not (streams or made.whole_parts):
            return _unusable(f"{made.folder} was prepared for a stream; run the data stage with this run's values.")
        if pod.index == 0 and not pin.exists():  # the data stage ran in a release of its own
            prepared.add_user(made.folder, run.name, run.artifacts.url or run.artifacts.folder, keeps_earlier=resumes)
            write_whole(pin, Path(made.folder).name.encode())
    except OSError as error:
        return _unreadable(error)
    pod.prepared_file.write_bytes(jsonform.dump(made))
    if pod.index == 0 and not (streams and resumes):  # the trainer then knows where each source is
        for warning in repeats(run, made.epochs(run.own_steps * run.global_batch_size, run.sequence_length)):
            say(f"warning: {warning}")
    return None


def check_weights(run: Run) -> Failure | None:
    folder, other, pretrained = run.checkpoint.folder, run.checkpoint.load_from, run.checkpoint.pretrained
    if reason := missing_input(run):
        return _unusable(f"{reason}.")
    needed = other not in ("", folder) and not (folder and has_checkpoint(Path(folder)))
    problem = _cannot_load(run) if needed else ""
    if problem:
        return _unusable(f"{problem} Correct training.checkpoint.loadFrom.")
    if pretrained and engine_of(run).checkpoints is MEGATRON:
        weights = Stored(0, newest_of_megatron(Path(pretrained)), MEGATRON)
        if SUMS_FILE in weights.sizes and not weights.sound:
            return _unusable(f"{weights.path} is damaged: {weights.finding.flaw}. Start from another checkpoint.")
    # Megatron's own format has this file, and FSDP's does not.
    if run.tuning.fsdp and pretrained and (newest_of_megatron(Path(pretrained)) / "metadata.json").exists():
        return _unusable(
            f"FSDP cannot load {pretrained}, which has another format; give its export as training.weights."
        )
    return None


def _cannot_load(run: Run) -> str:
    store = store_of(run, run.checkpoint.load_from)
    convention, path = store.convention, store.folder
    if run.checkpoint.step:
        return no_such_step(store, run.checkpoint.step, foreign=True)
    step = convention.step_of(path.name)
    if step is not None:
        return no_such_step(CheckpointStore(path.parent, convention), step, foreign=True)
    step = store.tracked() if convention.tracked else None
    if step is not None:
        return no_such_step(store, step, foreign=True)
    if path.is_dir() and convention.is_in(os.listdir(path)):  # a checkpoint that was renamed
        condition, flaw = Stored(0, path, convention).finding
        return f"{path} cannot be loaded: {flaw}." if condition is Condition.DAMAGED else ""
    found = (path / TRACKER).exists() if convention.tracked else newest_of_nemo(str(path))
    return "" if found else f"There is no checkpoint in {path}."


def measure_data(pod: Pod, say: Callable[[str], None]) -> Failure | None:
    """In Megatron's order every pod does this, and none may guess: all ranks must agree on the sizes."""
    streams, resumes = _stream_and_resume(pod.run)
    facts = pod.facts(look_for_checkpoint=False)
    run = with_own_data(pod.run, dataclasses.replace(facts, order=STREAM if streams else MEGATRON_ORDER))
    names = prefixes((*run.data.paths, *run.validation.paths))
    if not names or run.dry_run or (streams and pod.index):
        return None
    if streams and run.data.raw:  # the data stage wrote them whole, and a bucket would take minutes over thousands
        names = [*names[:: -(-len(names) // _PARTS_CHECKED)], *prefixes(run.validation.paths)]
    try:
        with ThreadPoolExecutor(32) as pool:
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
    if pod.index == 0 and not run.data.raw and not (streams and resumes):
        for warning in repeats(run, epochs_of(run, corpora)):
            say(f"warning: {warning}")
    if pod.index == 0 and pod.run.data.order == STREAM and not streams:
        say("the run began in Megatron's order and keeps it, so more steps or other data may repeat documents")
    if not engine_of(run).training_parts:  # it holds data out in its own way
        return None
    if streams:
        documents = sum(each.documents for each in corpora.values())
        validates = documents >= MIN_DOCUMENTS or bool(run.validation.paths)
        note = "" if validates else f"the data has {documents} documents, too few to hold any out for validation"
    else:
        blend = blend_of(run, corpora)
        validates, note = blend.validates, blend.note
    is_asked_for = any(key.startswith("validation.") for key in run.asked) and not run.validation.sets
    if run.validation.interval and not validates and is_asked_for:
        return _unusable(f"{note}; give it {MIN_DOCUMENTS} or more, or set training.validation.paths.")
    if note and run.validation.interval and pod.index == 0:
        say(f"warning: {note}")
    return None


def _unusable(summary: str) -> Failure:
    return Failure(cause="missing_input", kind=FATAL, summary=summary)


def _unreadable(error: OSError) -> Failure:
    return Failure(cause="storage_error", kind=FAULT, summary="The data cannot be read.", evidence=str(error))


def hub_files(attempt: CheckContext) -> CheckResult | None:
    pod, command = attempt.pod, attempt.command
    if not (command.hub_repos or command.hub_configs):
        return None
    return CheckResult(hub.prepare(command, attempt.env, pod.run.user_env, pod.scratch / "hub", attempt.say))


def first_pods_name(attempt: CheckContext) -> CheckResult:
    return CheckResult(wait_for_name(attempt.env["MASTER_ADDR"], attempt.pod.run.resilience.dns_timeout_s, attempt.say))


def wait_for_name(
    name: str, timeout_s: float, say: Callable[[str], None], resolve: Callable[[str, None], object] = socket.getaddrinfo
) -> Failure | None:
    """Rank 0 has no DNS record until its pod has an address."""
    deadline, waiting = time.monotonic() + timeout_s, False
    while True:
        try:
            resolve(name, None)
            return None
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline:
                return Failure(
                    cause="dns_timeout",
                    kind=FAULT,
                    summary=f"Rank 0's name {name} did not resolve in {timeout_s:g} s.",
                    evidence=str(error),
                    advice="See if pod 0 has started, or raise resilience.dnsTimeout. If no name resolves, check "
                    "network.clusterDomain; `pilothouse doctor` says whether the cluster needs network.dnsConfig.",
                )
        if not waiting:
            say(f"waiting up to {timeout_s:g} s for rank 0's name {name}")
            waiting = True
        time.sleep(min(1, timeout_s / 4))
