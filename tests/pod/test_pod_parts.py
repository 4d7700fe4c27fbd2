import ast
import os
import socket
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilothouse.paths import CHART
from pilothouse_pod.artifacts import pod_log
from pilothouse_pod.artifacts.pod_log import PodLog
from pilothouse_pod.artifacts.publisher import Publisher
from pilothouse_pod.checkpoints import megatron
from pilothouse_pod.checks.network import wait_for_name
from pilothouse_pod.formats import jsonform
from pilothouse_pod.formats.artifact_format import StartId, attempts
from pilothouse_pod.formats.redaction import Redactor, is_secret_name
from pilothouse_pod.formats.run import Run
from pilothouse_pod.monitors.watchdog import Watchdog
from support.commands import chart

RUNTIME = sorted((CHART / "pilothouse_pod").rglob("*.py"))


def test_the_runtime_needs_only_python_3_10():
    for path in RUNTIME:
        tree = ast.parse(path.read_text(), feature_version=(3, 10))
        modules = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
        modules += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        foreign = {module.split(".")[0] for module in modules} - sys.stdlib_module_names - {"pilothouse_pod"}
        assert "trainers" in path.parts or not foreign, path


def test_the_config_maps_hold_the_runtime_exactly():
    rendered = chart()
    maps = {document["metadata"]["name"]: document["data"] for document in rendered.of_kind("ConfigMap")}
    sources = [source["configMap"] for source in rendered.pod["spec"]["volumes"][0]["projected"]["sources"]]
    mounted = {item["path"]: maps[source["name"]][item["key"]] for source in sources for item in source["items"]}
    assert mounted == {str(path.relative_to(CHART)): path.read_text() for path in RUNTIME}


def test_waiting_for_rank_0_succeeds_late_or_gives_up():
    answers = iter([socket.gaierror(-2, "Name or service not known"), None])

    def late(name, port):
        if error := next(answers):
            raise error

    def never(name, port):
        raise socket.gaierror(-2, "Name or service not known")

    assert wait_for_name("rank0", 2, print, late) is None
    assert wait_for_name("rank0", 0.05, print, never).cause == "dns_timeout"


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "GITHUB_TOKEN_RO", "--wandb_key"]
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    ["TOKENIZERS_PARALLELISM", "NUM_OF_TOKENS_PER_CHUNK_COMBINE_API", "model.moe_token_dispatcher_type", "TOKEN_PATH"],
)
def test_names_that_only_look_secret(name):
    assert not is_secret_name(name)


def test_a_variable_from_a_secret_is_masked_whatever_its_name():
    assert Redactor({"ODD": "line one\nline two"}, (), ["ODD"]).text("x line two y") == "x [redacted] y"


def test_a_secret_is_masked_as_json_and_when_it_looks_like_a_path():
    env = {"A_PASSWORD": 'pass"word', "A_SECRET": "/fake9.abc", "GOOGLE_APPLICATION_CREDENTIALS": "/key.json"}
    assert Redactor(env).text(r"pass\"word /fake9.abc /key.json") == "[redacted] [redacted] /key.json"


def test_a_secret_across_the_cut_of_an_overlong_line_is_masked(tmp_path, monkeypatch, capfd):
    reads = iter([b"x" * pod_log.MAX_LINE_BYTES + b"open-", b"sesame\n", b""])
    with monkeypatch.context() as patch:
        patch.setattr(os, "read", lambda *_: next(reads))
        text = b"".join(PodLog(Redactor({"A_TOKEN": "open-sesame"}), None).follow(0))
    assert text.endswith(b"x[redacted]\n")
    assert text.count(b"x") == pod_log.MAX_LINE_BYTES


def test_a_full_artifact_folder_is_reported_and_caught_up_with(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(pod_log, "SEGMENT_BYTES", 100)
    log, start = PodLog(Redactor({}), tmp_path / "spool"), StartId(0.0, "workload", 0, "job", "pod")
    folder = tmp_path / "out" / start.folder
    folder.mkdir(parents=True)
    (folder / ".pod.part").symlink_to("/dev/full")
    for number in range(20):
        log.write(b"line %d\n" % number)
    publisher = Publisher(tmp_path / "out", start, log, tmp_path / "output", lambda: {"start.json": b"{}"})
    publisher.start(0.01)
    publisher.close()
    lines = [line[25:] for path in sorted(folder.glob("log-*")) for line in path.read_text().splitlines()]
    assert lines[:20] == [f"line {number}" for number in range(20)]
    assert "No space left on device" in capfd.readouterr().out
    assert not publisher.error
    assert len(list((tmp_path / "spool").iterdir())) <= 1


def test_starts_are_grouped_into_attempts_across_preemptions_and_restarts():
    starts = [(1, 0, "a"), (2, 1, "a"), (10, 1, "a"), (11, 0, "a"), (20, 1, "b")]
    ids = [StartId(at, "workload", index, job, f"p{at}") for at, index, job in starts]
    assert [StartId.of(f"{start.folder}/exit.json") for start in ids] == ids
    assert [[start.started_at for start in group] for group in attempts(ids)] == [[1, 2], [11, 10], [20]]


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


def save(folder, step, complete=True):
    iteration = folder / f"iter_{step:07}"
    iteration.mkdir()
    (iteration / "__0_0.distcp").write_text("shard")
    if complete:
        (iteration / ".metadata").touch()
        with zipfile.ZipFile(iteration / "train_state.pt", "w") as state:
            state.writestr("step", str(step))


@pytest.mark.parametrize("tracker", ["20", "", "30", "\0\0"])
def test_repair_finds_the_newest_complete_checkpoint(tmp_path, tracker):
    for step in (10, 20, 30):
        save(tmp_path, step, complete=step < 30)
    (tmp_path / megatron.ATTEMPTS).mkdir()
    (tmp_path / megatron.TRACKER).write_text(tracker)
    (tmp_path / megatron.BRIDGE_TRACKER).write_text("torn")
    list(megatron.repair(tmp_path))
    assert (tmp_path / megatron.TRACKER).read_text() == "20"
    assert (tmp_path / megatron.BRIDGE_TRACKER).read_bytes() == (tmp_path / "iter_0000020/train_state.pt").read_bytes()
    assert [int(path.name[5:]) for path in sorted(tmp_path.glob("iter_*"))] == [10, 20] + [30] * (tracker == "30")


def test_repair_leaves_another_trainers_checkpoints_alone(tmp_path):
    save(tmp_path, 10, complete=False)
    (tmp_path / megatron.TRACKER).write_text("10")
    assert list(megatron.repair(tmp_path)) == []
    assert (tmp_path / "iter_0000010").exists()


def test_repair_deletes_nothing_on_a_read_error_or_in_a_folder_that_is_not_ours(tmp_path):
    save(tmp_path, 10, complete=False)
    (tmp_path / "iter_0000010/.metadata").touch()
    with pytest.raises(ValueError, match="another trainer's checkpoint"):
        list(megatron.repair(tmp_path))
    (tmp_path / megatron.ATTEMPTS).mkdir()
    (tmp_path / "iter_0000010/train_state.pt").mkdir()  # reading it fails, as on a mount that is in trouble
    with pytest.raises(OSError, match="train_state"):
        list(megatron.repair(tmp_path))
    assert (tmp_path / "iter_0000010/__0_0.distcp").exists()


def test_the_watchdog_allows_for_steps_that_are_not_logged():
    run = chart("workload.arguments={logger.log_interval=50}").run
    assert not Watchdog(run, now=0).overdue(2700 + 50 * 62.53)


def test_repair_refuses_to_start_afresh_when_the_checkpoints_are_gone(tmp_path):
    (tmp_path / megatron.TRACKER).write_text("10")
    with pytest.raises(ValueError, match="names no complete checkpoint"):
        list(megatron.repair(tmp_path))


def test_the_watchdog_allows_for_start_up_slow_steps_and_saves():
    watchdog = Watchdog(chart().run, now=0)
    assert not watchdog.overdue(2600)
    assert "start-up" in watchdog.overdue(2800)
    for step in range(1, 6):
        watchdog.note(1000 + 100 * step, "step", step, 50)
    assert not watchdog.overdue(1500 + 490)
    assert "500 s are allowed for a step" in watchdog.overdue(1500 + 510)
    watchdog.note(1500, "saving", 5)
    watchdog.note(1500, "step", 5, 50)  # the last pod's line, a moment late
    assert not watchdog.overdue(1500 + 1300)
    watchdog.note(2700, "saved", 5)
    watchdog.note(2700, "step", 5, 50)
    assert not watchdog.overdue(2700 + 510)  # Megatron is deleting the oldest checkpoint
    watchdog.note(2800, "step", 6, 50)
    assert "a step" in watchdog.overdue(2800 + 510)
    watchdog.note(2800, "saving", 6)
    assert not watchdog.overdue(2800 + 3 * 1200)
    assert "a save" in watchdog.overdue(2800 + 3 * 1200 + 510)


@pytest.mark.parametrize(("log_interval", "steps"), [(1, range(1, 21)), (3, range(3, 19, 3))])
def test_the_watchdog_allows_for_a_validation_only_while_one_is_due(log_interval, steps):
    values = {"training.validation": {"interval": 20, "batches": 30}, "resilience.stepTime": 1}
    watchdog = Watchdog(chart(f"workload.arguments={{logger.log_interval={log_interval}}}", values=values).run, now=0)
    for step in steps:
        watchdog.note(10 * step, "step", step, 50)
        assert bool(watchdog.overdue(10 * step + 400)) == (step != steps[-1])
    assert "a validation" in watchdog.overdue(10_000)
    watchdog.note(300, "validated", 20)
    assert "a step" in watchdog.overdue(300 + 400)
