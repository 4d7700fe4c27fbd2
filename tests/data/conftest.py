import copy
import itertools
import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from data_samples import TOKENIZER, run_of

from pilothouse_pod.data import stage as program
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.prepared import RECORD, Prepared


@pytest.fixture(scope="session")
def shared_tokenizer():
    if not (TOKENIZER / ".complete").exists():
        pytest.fail(f"{TOKENIZER} is missing; `make test` installs it")
    with mock.patch.dict(os.environ):
        return program.load_tokenizer(run_of("/"))


@pytest.fixture
def tokenizer(shared_tokenizer):
    """A test may set its template, and nothing else."""
    return copy.copy(shared_tokenizer)


@pytest.fixture
def stage(tmp_path_factory, tokenizer, monkeypatch, capsys):
    """Runs one pod of the data stage in this process. Each call is a new JobSet, unless it names one."""
    folder, load, numbers = tmp_path_factory.mktemp("stage"), program.load_tokenizer, itertools.count()
    monkeypatch.setattr(
        program, "load_tokenizer", lambda run: tokenizer if run.data.tokenizer == str(TOKENIZER) else load(run)
    )

    def run_pod(*, jobset=None, index=0, pods=1, into=folder / "prepared", **settings):
        (folder / "run.json").write_bytes(jsonform.dump(run_of(into, **settings)))
        (record := folder / RECORD).unlink(missing_ok=True)
        env = {"PILOTHOUSE_RUN_FILE": folder / "run.json", "PILOTHOUSE_OUTPUT_DIR": folder}
        env |= {"JOB_UUID": jobset or next(numbers), "JOB_COMPLETION_INDEX": index, "NNODES": pods}
        with mock.patch.dict(os.environ, {name: str(value) for name, value in env.items()}):
            code = program.main()
        made = jsonform.load(Prepared, json.loads(record.read_bytes())) if record.exists() else None
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, made=made, folder=made and Path(made.folder), output=folder)

    return run_pod
