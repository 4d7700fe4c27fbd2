"""A corpus of many parts, on Megatron's own datasets."""

import array
import dataclasses
import json
import os
import resource
import subprocess
import sys
import types
from pathlib import Path

import numpy
import pytest
from real_bridge import python_path

from pilothouse_pod.engines.blend import blend_of
from pilothouse_pod.engines.bridge.examples import Sampler
from pilothouse_pod.records.corpus import index_of, read_corpus
from pilothouse_pod.records.prepared import DataCounts, Prepared
from pilothouse_pod.spec.run import Data, Validation
from pilothouse_pod.supervisor.checks.storage import data_index
from support.launchers import run_script
from support.pods import pod_of

SEPARATOR, DOCUMENT, DOCUMENTS = 9, [5, 6, 7, 9], 3000


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Sixty parts of one source weigh 0.7, and the one of another 0.3."""
    folder = tmp_path_factory.mktemp("corpus")
    parts = [DataCounts(name=f"part-{n}", source=n // 60, tokens=len(DOCUMENT) * DOCUMENTS) for n in range(61)]
    for part in parts:
        (folder / f"{part.name}.idx").write_bytes(index_of(array.array("i", [len(DOCUMENT)] * DOCUMENTS), 2))
        (folder / f"{part.name}.bin").write_bytes(array.array("H", DOCUMENT * DOCUMENTS).tobytes())
    paths = Prepared(folder=str(folder), sources=("web", "ours"), weights=(0.7, 0.3), parts=tuple(parts)).blend()
    sizes = {"steps": 2000, "global_batch_size": 16, "sequence_length": 8}
    validation = Validation(interval=200, batches=2)
    run = dataclasses.replace(pod_of().run, engine="bridge", data=Data(paths=paths), validation=validation, **sizes)
    blend = blend_of(run, {name: read_corpus(name) for name in paths[1::2]})
    case = {"paths": blend.paths, "split": blend.split, "surplus": blend.surplus, "separator": SEPARATOR, "length": 8}
    (folder / "case.json").write_text(json.dumps(case | {"sizes": [32_000, 11 * 2 * 16, 32]}))
    program = [sys.executable, Path(__file__).with_name("real_datasets.py"), folder]
    printed = subprocess.check_output(program, env=os.environ | {"PYTHONPATH": python_path()})
    return json.loads(printed.splitlines()[-1]) | {"index": folder / "index"}


@pytest.mark.slow
def test_an_uneven_blend_builds_and_training_indexes_hardly_more_than_it_reads(built):
    assert "oversamples" in built["unrepaired"]
    assert built["samples"] >= 32_000 and built["spare"] < 1.02


@pytest.mark.slow
def test_a_separator_that_is_also_the_padding_token_reaches_the_model_and_counts_as_a_documents_end(built):
    assert sorted(built["tokens"]) == sorted(DOCUMENT * 2)
    assert built["loss_mask"] == [token != SEPARATOR for token in built["tokens"]]


@pytest.mark.slow
def test_pod_0_removes_the_index_files_that_are_cut_short_and_no_other(built):
    files = sorted(built["index"].glob("*.npy"))
    cut = [next(path for path in files if kind in path.name) for kind in ("shuffle", "-sample_index", "dataset_index")]
    for path, size in zip(cut, (-1, 40, 0), strict=True):
        path.write_bytes(path.read_bytes()[:size])
    data_index(types.SimpleNamespace(pod=pod_of(data=Data(index_folder=str(built["index"]))), say=print))
    assert [path for path in files if not path.exists()] == sorted(cut)
    assert all(numpy.load(path, mmap_mode="r").ndim for path in files if path.exists())


@pytest.mark.slow
def test_every_pod_may_open_the_files_of_512_parts(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        run = run_script(f"meet; (( $(ulimit -Sn) >= {min(hard, 512 * 9 + 1024)} ))", tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert run.exit_codes == [0, 0]


@pytest.mark.parametrize(("count", "replicas", "batch"), [(100, 64, 1), (3, 2, 1), (5, 8, 2), (950, 32, 1)])
def test_each_epoch_has_every_pack_once_in_an_order_that_no_layout_or_resume_changes(count, replicas, batch):
    def read(consumed, steps, replicas, batch):
        ranks = [
            iter(Sampler(count, 7, consumed, rank=rank, replicas=replicas, batch=batch)) for rank in range(replicas)
        ]
        return [index for _ in range(steps) for rank in ranks for index in next(rank)]

    order = read(0, 3 * count, replicas, batch)
    epochs = [order[start : start + count] for start in range(0, len(order), count)]
    assert {tuple(sorted(epoch)) for epoch in epochs} == {tuple(range(count))}
    assert len(set(map(tuple, epochs))) > 1
    assert read(11, len(order) - 11, 1, 1) == order[11:]
