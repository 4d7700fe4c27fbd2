"""The data stage's program. Each file is written atomically, so a restart or another run can reuse what is there."""

import contextlib
import errno
import functools
import io
import os
import posixpath
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pilothouse_pod.checkpoints import data_position
from pilothouse_pod.checkpoints.resume_point import store_of
from pilothouse_pod.data import hub_datasets, lineage, named_sets, overlap, packing, reuse, run_order, vocabulary
from pilothouse_pod.data.digests import with_digests
from pilothouse_pod.data.files import DataError, Source, describe_left_out, find_sources
from pilothouse_pod.data.job import BAD, Job
from pilothouse_pod.data.preparing import Preparation
from pilothouse_pod.data.records import by_line, too_many_bad
from pilothouse_pod.data.stream import Stream
from pilothouse_pod.data.template import separator_of
from pilothouse_pod.engines.stage_commands import data_folder, tokenizer
from pilothouse_pod.records import jsonform, prepared
from pilothouse_pod.records.exit_codes import FAULT, LASTING_ERRNOS, refuse
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.log_lines import say, say_made, say_skipped
from pilothouse_pod.records.prepared import Prepared
from pilothouse_pod.spec.run import STREAM, Run, read_run


def load_tokenizer(run: Run) -> Any:
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    from transformers import AutoTokenizer

    name, vocab = tokenizer(run), run.model.vocab if run.model else 0
    way_out = "set training.data.tokenizer to the model's own, or training.trustRemoteCode if it has code"
    try:
        loaded: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=run.trust_remote_code)
    except Exception as error:  # the tokenizers library raises a bare Exception
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT, errno.EACCES):
            raise  # a failure of the mount, which a restart may fix
        raise DataError(f"{name} holds no tokenizer ({' '.join(str(error).split()):.200}); {way_out}") from None
    # Given a folder with a config and nothing else, transformers makes up a tokenizer of a few special tokens.
    if not loaded.is_fast or loaded.eos_token_id is None or len(loaded) <= len(loaded.all_special_ids):
        raise DataError(f"{name} needs a tokenizer.json and an end-of-text token; {way_out}")
    if vocab and len(loaded) > vocab:
        raise DataError(f"{name} has {len(loaded):,} tokens, and the model only {vocab:,}; use its own tokenizer")
    loaded.backend_tokenizer.no_truncation()
    loaded.backend_tokenizer.no_padding()
    return loaded


def prepare(job: Job, list_sources: Callable[[], list[Source]]) -> Prepared | None:
    """Pod 0 finishes the stage and returns what it made. The other pods do their share and return None."""
    run, jobset_uid, index, pods = job.run, job.jobset_uid, job.index, job.pods
    versions = Path(data_folder(run))
    if done := prepared.named_in(prepared.pin_file(versions, jobset_uid)):
        say_skipped("data", done.folder)
        return None if index else done
    sources, loaded = list_sources(), load_tokenizer(run)
    separator = separator_of(loaded, run.data.separator) if run.data.raw else None
    resumes = data_position.settled_folder(run) is not None
    saved = data_position.saved_order(run) if run.data.order == STREAM else None
    earlier = lineage.earlier_data(run, saved)
    vocabulary.check(run, loaded.backend_tokenizer.to_str(), earlier)
    named_sets.prepare(job, loaded, load_tokenizer, sources)
    began_in_megatrons_order = resumes and run.data.order != STREAM
    done = None
    if began_in_megatrons_order and separator == loaded.eos_token_id:
        done = reuse.of_format_1(run, sources, pods)
    if done:
        say_skipped("data", done.folder)
    else:
        sources = with_digests(job, sources)
        done = _find_or_make(Preparation(job, sources, loaded, separator, saved, earlier), sources)
    if index or not done:
        return None
    _check(run, done)  # the run that made it may have allowed more
    job = replace(job, folder=Path(done.folder))
    if run.data.chat:
        packing.convert_for_trainer(job)
    if began_in_megatrons_order:
        _warn_of_other_data(run, done)
    _add_user(run, done, resumes)
    for pointer in (prepared.pin_file(versions, jobset_uid), versions / prepared.NEWEST):
        job.write(f"../{pointer.name}", job.folder.name.encode())
    return done


def _add_user(run: Run, done: Prepared, resumes: bool) -> None:
    """Also of the parts that a branch reads in its parent's training.finetune.folder."""
    artifacts = run.artifacts.url or run.artifacts.folder
    prepared.add_user(done.folder, run.name, artifacts, keeps_earlier=resumes)
    for folder in sorted({posixpath.dirname(done.path_of(part.name)) for part in done.parts}):
        if Path(folder).parents[1] != Path(done.folder).parents[1]:
            say(f"the run also reads {folder}, so keep that until it has ended")
            with contextlib.suppress(OSError):  # another team's may be read-only
                prepared.add_user(folder, run.name, artifacts, keeps_earlier=True)


def _find_or_make(preparation: Preparation, sources: Sequence[Source]) -> Prepared | None:
    left_out = tuple(describe_left_out(sources))
    if done := prepared.read(preparation.job.folder):
        say_skipped("data", done.folder)
        return replace(done, left_out=left_out)
    if done := preparation.make():
        done = replace(done, left_out=left_out)
        _check(preparation.job.run, done)
        preparation.job.write(prepared.RECORD, jsonform.dump(done))
        say("stage data is complete")
    return done


def _warn_of_other_data(run: Run, done: Prepared) -> None:
    release = store_of(run).ledger().release if run.checkpoint.folder else ""
    before = prepared.named_in(prepared.pin_file(Path(done.folder).parent, release))
    if before and [(part.records, part.tokens) for part in before.parts] != [(p.records, p.tokens) for p in done.parts]:
        say(
            f"warning: the data is no longer that of {before.folder}, and the run does not read it as a stream; "
            "so from here on it may repeat documents, and pass over others"
        )


def _epochs_of_a_resumed_stream(run: Run, done: Prepared) -> dict[str, float]:
    with contextlib.suppress(OSError):  # the trainer reports an index that is gone
        if run.data.order == STREAM and (saved := data_position.saved_order(run)):
            step = saved.step if data_position.loaded_folder(run) else 0
            stream = Stream(run_order.orders(run, done, saved, step).training)
            return {name: each.own for name, each in run_order.epochs(run, stream, step).items()}
    return {}


def _check(run: Run, done: Prepared) -> None:
    bad, allowed = done.lost(BAD), run.data.max_bad_records
    if bad > allowed:
        first = done.notes(BAD)[0].removeprefix(f"{BAD}: ")
        raise too_many_bad(f"{first}; in all {counted(bad, 'record')} cannot be read", allowed)
    if run.data.chat and not done.packs("training"):
        why = f" ({done.notes()[0]})" if done.notes() else ""
        raise DataError(f"no example is left to train on{why}; check training.data.chat and training.sequenceLength")
    if not run.data.raw:
        return
    for n, name in enumerate(done.sources):
        if done.tokens_of(n) <= run.sequence_length:
            tokens = counted(done.tokens_of(n), "token")
            raise DataError(f"{name} has {tokens}, too few for a sequence of {run.sequence_length}; give it more text")


def main() -> int:
    env = os.environ
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the notes quote bad records
    run = read_run(env["PILOTHOUSE_RUN_FILE"])
    try:
        if not run.data.own:
            job = Job(run=run, folder=Path(run.finetune.folder), jobset_uid=env["JOB_UUID"])
            named_sets.prepare(job, load_tokenizer(run), load_tokenizer)
            return 0
        run = replace(run, data=replace(run.data, order=data_position.order_of(run)))
        digests, index, pods = Path(data_folder(run)).with_name(".digests"), env["JOB_COMPLETION_INDEX"], env["NNODES"]
        job = Job(run=run, folder=digests, jobset_uid=env["JOB_UUID"], index=int(index), pods=int(pods))
        list_sources = functools.cache(lambda: find_sources(hub_datasets.download(job)))
        done = prepare(job, list_sources)
    except DataError as error:
        return refuse(by_line(str(error)))
    except OSError as error:
        if error.errno in LASTING_ERRNOS:
            return refuse(f"stage data cannot write {data_folder(run)} ({error}); check training.finetune.folder")
        say(f"stage data failed: {error}")
        return FAULT
    contamination = overlap.check(job, list_sources, done)
    if done:
        for note in done.notes():
            say(note)
        overlap.report(contamination, env["PILOTHOUSE_OUTPUT_DIR"])
        epochs = _epochs_of_a_resumed_stream(run, done)
        sequences = round(run.epochs * done.sequences) or run.own_steps * run.global_batch_size
        for line in done.describe(sequences, run.sequence_length, epochs):
            say_made(line)
        Path(env["PILOTHOUSE_OUTPUT_DIR"], prepared.RECORD).write_bytes(jsonform.dump(done))
    return 0


if __name__ == "__main__":
    if not read_run(os.environ["PILOTHOUSE_RUN_FILE"]).trust_remote_code:
        sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would spend seconds on importing it
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.exit(main())
