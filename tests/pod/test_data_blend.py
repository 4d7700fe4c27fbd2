"""The user's .bin/.idx files: what the chart refuses, what the pod checks, and what Megatron is told to read."""

import array
import dataclasses
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilothouse.errors import InputError
from pilothouse.planning.plan import plan_for
from pilothouse.values.recipes import request_for
from pilothouse_pod.engines.blend import blend_of
from pilothouse_pod.records.corpus import Corpus, index_of
from pilothouse_pod.spec.run import Validation
from support.commands import chart, refusal
from support.launchers import run_script

BASE = {"artifacts.bucket": "logs", "volumes.mounts": ["gs://data:/data"], "training.model": "llama3_8b"}
TRAIN = BASE | {"training.mode": "train", "training.data.paths": ["/data/a", "/data/b"]}
LARGE = Corpus(documents=10**9, tokens=10**12)


@pytest.mark.parametrize("key", ["data", "validation"])
@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["/data/c4.jsonl"], "another kind of file and not the prefix of a .bin and .idx pair; give text"),
        (["/data/c4.json.GZ"], "another kind of file"),
        (["/data/c4/"], "a folder"),
        (["/data"], "a folder"),
        (["/data/c4_*"], "a pattern"),
        (["/data/a", 0.7, "/data/b", 0.3], "weights out of order; put one weight before each path"),
        ([0.7, "/data/a", "/data/b"], "weights out of order"),
        ([0.7, 0.3, "/data/a", "/data/b"], "weights out of order"),
        ([0, "/data/a", 1, "/data/b"], "a weight above 0"),
        ([1], "weights and no path"),
    ],
)
def test_a_bad_blend_is_refused_by_the_chart_and_by_plan(key, paths, message):
    with pytest.raises(InputError, match=f"training.{key}.paths") as refused:
        plan_for(request_for(None).with_values(TRAIN | {f"training.{key}.paths": paths}))
    assert message in str(refused.value)


def test_a_prefix_that_looks_like_a_file_can_be_named_by_its_bin():
    run = chart(values=TRAIN | {"training.data.paths": [2, "/data/c4.json.bin", 0.5, "/data/b.idx"]}).run
    assert run.data.paths == ("2", "/data/c4.json", "0.5", "/data/b")


def test_a_pair_that_is_named_by_both_its_files_counts_once():
    run = chart(values=TRAIN | {"training.data.paths": ["/data/a.bin", "/data/a.idx", "/data/b.idx"]}).run
    assert run.data.paths == ("/data/a", "/data/b")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (BASE, (0, 0)),
        (BASE | {"training.mode": "train", "training.data.allowMock": True}, (0, 0)),
        (BASE | {"training.data.paths": ["/data/a"]}, (0, 0)),
        (BASE | {"training.validation.batches": 3}, (5, 3)),
        (BASE | {"training.mode": "train", "training.task": "sft", "training.steps": 1000}, (100, 2)),
        (TRAIN | {"training.steps": 100_000}, (1000, 10)),
        (TRAIN | {"training.steps": 3}, (1, 1)),
        (TRAIN | {"training.validation.interval": 0}, (0, 0)),
        (TRAIN | {"workload.arguments": ["train.eval_iters=0"]}, (0, 0)),
    ],
)
def test_validation_is_on_in_train_mode_with_real_data_or_on_request(values, expected):
    validation = chart(values=values).run.validation
    assert (validation.interval, validation.batches) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (BASE, "goes with training.data.paths"),
        (TRAIN | {"training.validation.interval": 0}, "turns validation off"),
        (BASE | {"training.engine": "smoke", "training.model": None}, "smoke engine does not support"),
    ],
)
def test_validation_paths_that_would_not_be_read_are_refused(values, message):
    assert message in refusal(values=values | {"training.validation.paths": ["/data/v"]})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"workload.arguments": ["dataset.eod_mask_loss=true"]}, "no effect on a stream; remove it, or set"),
        ({"workload.arguments": ["dataset.reset_attention_mask=true"]}, "set training.data.maskDocuments=true"),
        ({"training.data.maskDocuments": True, "training.microBatchSize": 2}, "set training.microBatchSize=1"),
        ({"training.data.maskDocuments": True, "training.data.order": "megatron"}, "only in a stream"),
        ({"training.data.heldOut": 0.1, "training.data.order": "megatron"}, "only in a stream"),
    ],
)
def test_a_setting_of_the_other_order_is_refused(values, message):
    assert message in refusal(values=TRAIN | values)


@pytest.fixture(scope="module")
def run():
    return chart(values=TRAIN | {"training.data.order": "megatron"}).run


def test_large_files_keep_their_training_samples_when_validation_is_on(run):
    blend = blend_of(run, {"/data/a": LARGE, "/data/b": LARGE})
    assert (blend.paths, blend.split, blend.note) == (("/data/a", "/data/b"), "9999,10,0", "")


def test_a_blend_that_would_run_out_is_weighted_by_size(run):
    small = {"/data/a": Corpus(10**5, 10**6), "/data/b": Corpus(10**5, 3 * 10**6)}
    unvalidated = dataclasses.replace(run, validation=Validation())
    assert blend_of(unvalidated, small).paths == ("1000000", "/data/a", "3000000", "/data/b")


@given(st.integers(1, 3000))
def test_every_file_keeps_documents_for_both_training_and_validation(run, documents):
    blend = blend_of(run, {"/data/a": LARGE, "/data/b": Corpus(documents, 1000 * documents)})
    assert blend.validates == (documents >= 10)
    if blend.validates:
        training, held_out, _ = map(int, blend.split.split(","))
        assert 0.89 * documents < round(documents * training / (training + held_out)) < documents  # as Megatron rounds


@given(st.integers(1, 9000))
def test_with_validation_off_no_part_of_a_file_is_left_empty_for_megatron_to_loop_on(run, documents):
    unvalidated = dataclasses.replace(run, validation=Validation())
    split = blend_of(unvalidated, {"/data/a": LARGE, "/data/b": Corpus(documents, 1000 * documents)}).split
    parts = [part for part in map(int, (split or "9999,8,2").split(",")) if part]
    assert len({0, *(round(documents * end / sum(parts)) for end in itertools.accumulate(parts))}) == len(parts) + 1
    assert not split or documents < 5000


def index(documents):
    return index_of(array.array("i", [1] * documents), 2)


@pytest.mark.parametrize(
    ("files", "asked", "code", "message"),
    [
        ({"a.bin": b"xx"}, {}, 42, "a.idx; correct training.data.paths"),
        ({"a.idx": index(20)}, {}, 42, "a.bin; correct training.data.paths"),
        ({"a.idx": b'{"text": ""}', "a.bin": b"xx"}, {}, 42, "a.idx is not a Megatron index"),
        ({"a.idx": index(20), "a.bin": b""}, {}, 42, "a.bin holds no tokens"),
        ({"a.idx": index(3), "a.bin": b"xxyyzz"}, {"interval": 1}, 42, "or set training.validation.paths"),
        ({"a.idx": index(3), "a.bin": b"xxyyz"}, {}, 42, "a.bin is cut short: it has 5 of its 6 bytes"),
        ({"a.idx": index(3)[:-1], "a.bin": b"xxyyzz"}, {}, 42, "a.idx is cut short"),
        ({"a.idx": index(3), "a.bin": b"xxyyzz"}, {}, 0, "has 3 documents, too few to hold any out"),
    ],
)
def test_the_pod_looks_at_the_files_before_the_ranks_start(tmp_path, files, asked, code, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    training = {"engine": "bridge", "mode": "train", "model": "llama3_8b", "precision": "bf16", "validation": asked}
    values = {"training": training | {"data": {"paths": [str(tmp_path / "a")]}}}
    finished = run_script("true", tmp_path / "out", values, pods=1)
    assert finished.exit_codes == [code]
    assert message in finished.log()
