"""What is stored."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilothouse_pod.records import jsonform, log_lines
from pilothouse_pod.records.artifact_format import StartId, attempts
from pilothouse_pod.records.formatting import did_you_mean, duration
from pilothouse_pod.records.whole_file import replacing
from pilothouse_pod.spec.run import Platform, Run


def test_starts_are_grouped_into_attempts_across_preemptions_and_restarts():
    starts = [(1, 0, "a"), (2, 1, "a"), (10, 1, "a"), (11, 0, "a"), (20, 1, "b")]
    ids = [StartId(at, "workload", index, job, f"p{at}") for at, index, job in starts]
    assert [StartId.of(f"{start.folder}/exit.json") for start in ids] == ids
    assert [[start.started_at for start in group] for group in attempts(ids)] == [[1, 2], [11, 10], [20]]


def test_blamed_attempts_are_read_in_this_releases_form_and_the_first_releases():
    old = "restart 0 failed first on node gke-1 (gpu_fault) at 1970-01-01T00:01:00.000Z after 9 s"
    new = log_lines.BlamedAttempt(1, "gke-2.x", "rank_killed", 120.5, 30)
    listed = f"in any words: {old}; {new}"
    assert list(log_lines.blamed_attempts(listed)) == [(0, "gke-1", "gpu_fault", 60, 9), new]
    assert len(list(log_lines.blamed_attempts(listed[:-2]))) == 1  # cut in the middle of a number


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "tp", "gpu"]), inner),
    max_leaves=5,
)


@given(st.sampled_from(["name", "platform", "layout", "stages", "arguments", "gpus", "learningRate"]), JSON)
def test_a_damaged_run_loads_or_raises_value_error(key, value):
    platform = {"name": "a", "gpu": "b", "gpuName": "c", "gpusPerNode": 1}
    sound = {"name": "x", "engine": "smoke", "platform": platform, "gpus": 1, "nodes": 1, "gpusPerNode": 1}
    try:
        run = jsonform.load(Run, sound | {key: value})
    except ValueError:
        return
    assert isinstance(run.name, str)
    assert isinstance(run.layout.tp, int)


@pytest.mark.parametrize(
    ("gpu", "generation", "hopper"), [("h100", "", True), ("gb200", "", False), ("x", "hopper", True)]
)
def test_a_stored_platform_without_a_generation_is_known_by_its_gpu(gpu, generation, hopper):
    assert Platform(name="a", gpu=gpu, gpu_name="b", gpus_per_node=8, generation=generation).is_hopper == hopper


def test_an_interrupted_write_leaves_the_old_file_and_no_other(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "file") as temporary:
        temporary.write_text("ne")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("word", "meant"), [("training.stepz", "training.steps"), ("STEPS", "training.steps"), ("training.bogus", "")]
)
def test_a_suggestion_is_near_in_its_last_word(word, meant):
    assert did_you_mean(word, ["training.steps", "training.task"]) == (meant and f"did you mean {meant}?")


@pytest.mark.parametrize(
    ("seconds", "full", "brief"),
    [(59, "59.0 s", "59s"), (150, "2 min 30 s", "2m"), (3900, "65 min 0 s", "1h05m"), (200_000, "2 d 8 h", "2d7h")],
)
def test_durations(seconds, full, brief):
    assert (duration(seconds), duration(seconds, brief=True)) == (full, brief)
