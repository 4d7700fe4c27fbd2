"""The data stage's program. Each file is written atomically, so a restart or another run can reuse what is there."""

import dataclasses
import errno
import io
import os
import sys
from pathlib import Path
from typing import Any

from pilothouse_pod.data import chat, raw
from pilothouse_pod.data.files import DataError, digest, find_sources, folder_digest
from pilothouse_pod.data.job import BAD, Job
from pilothouse_pod.data.records import by_line, too_many_bad
from pilothouse_pod.data.template import separator_of
from pilothouse_pod.engines.stage_commands import data_folder, tokenizer
from pilothouse_pod.records import jsonform, prepared
from pilothouse_pod.records.exit_codes import FAULT, LASTING_ERRNOS, refuse
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.log_lines import say, say_made, say_skipped
from pilothouse_pod.records.prepared import Prepared
from pilothouse_pod.spec.run import Run, read_run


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
    return loaded


def prepare(run: Run, jobset_uid: str, index: int = 0, pods: int = 1) -> Prepared | None:
    """Pod 0 finishes the stage and returns what it made. The other pods do their share and return None."""
    versions = Path(data_folder(run))
    if done := prepared.named_in(prepared.pin_file(versions, jobset_uid)):
        say_skipped("data", done.folder)
        return None if index else done
    sources = find_sources(run)
    files = [file for source in sources for file in source.files]
    weights = tuple(source.weight for source in sources if source.weight)
    separator: int | None = None
    form: list[object] = [chat.VERSION]  # what else decides the output
    if run.data.raw:  # chat data that is packed already needs no tokenizer, so it loads one later
        loaded = load_tokenizer(run)
        separator = separator_of(loaded, run.data.separator)
        cuts = [(part.pieces[0].file.path, part.pieces[0].start) for part in raw.parts_of(sources, pods)]
        form = [cuts] if separator == loaded.eos_token_id else [cuts, separator]
    folder = versions / digest(files, folder_digest(tokenizer(run)), *form)
    job = Job(run=run, folder=folder, sources=sources, index=index, pods=pods)
    if others := [path for source in sources for path in source.ignored]:
        say(f"passing over {counted(len(others), 'file')} of other kinds: {', '.join(others[:5])}")
    if done := prepared.read(folder):
        _check(run, done)  # the run that made it may have allowed more
        say_skipped("data", folder)
    else:
        say(f"stage data writes {folder}, from {counted(len(files), 'file')}")
        folder.mkdir(parents=True, exist_ok=True)
        parts = chat.pack(job, load_tokenizer(run)) if separator is None else raw.tokenise(job, loaded, separator)
        if index:
            return None
        done = Prepared(folder=str(folder), sources=tuple(s.name for s in sources), weights=weights, parts=tuple(parts))
        if separator is not None:
            done = dataclasses.replace(done, separator=loaded.convert_ids_to_tokens(separator), separator_id=separator)
        done = _with_line_numbers(done)
        _check(run, done)
        job.write(prepared.RECORD, jsonform.dump(done))
        say("stage data is complete")
    if index:
        return None
    if run.data.chat:
        chat.convert_for_trainer(job)
    for pointer in (prepared.pin_file(versions, jobset_uid), versions / prepared.NEWEST):
        job.write(f"../{pointer.name}", folder.name.encode())
    return done


def _with_line_numbers(done: Prepared) -> Prepared:
    exact = dict(zip(done.notes(), by_line(done.notes()), strict=True))
    parts = (dataclasses.replace(part, notes=tuple(exact.get(n, n) for n in part.notes)) for part in done.parts)
    return dataclasses.replace(done, parts=tuple(parts))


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
        done = prepare(run, env["JOB_UUID"], int(env["JOB_COMPLETION_INDEX"]), int(env["NNODES"]))
    except DataError as error:
        return refuse(*by_line([str(error)]))
    except OSError as error:
        if error.errno in LASTING_ERRNOS:
            return refuse(f"stage data cannot write {data_folder(run)} ({error}); check training.finetune.folder")
        say(f"stage data failed: {error}")
        return FAULT
    if done:
        for note in done.notes():
            say(note)
        for line in done.describe(run.steps * run.global_batch_size, run.sequence_length):
            say_made(line)
        Path(env["PILOTHOUSE_OUTPUT_DIR"], prepared.RECORD).write_bytes(jsonform.dump(done))
    return 0


if __name__ == "__main__":
    sys.exit(main())
