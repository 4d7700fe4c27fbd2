"""The real W&B client against a server on loopback, and TensorBoard's own reader."""

import dataclasses
import os
import socket
import subprocess
import sys
import time

import pytest

from pilothouse_pod.engines.curves import scores, wandb_sender
from pilothouse_pod.engines.curves.wandb_sender import Job, Sender
from pilothouse_pod.engines.curves.writing import Segments
from pilothouse_pod.records.curve_points import HEADER, Experiment, Point, points_in
from pilothouse_pod.spec.run import Artifacts
from pilothouse_pod.spec.run import Wandb as Names
from support.made_runs import two_pods
from support.trackers import KEY, LIBRARIES, Wandb, tensorboard

pytestmark = pytest.mark.slow
NAMES = {"project": "p", "id": "one", "name": "run"}


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Wandb() as wandb:
        for name, value in wandb.env(tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("PYTHONPATH", LIBRARIES, prepend=os.pathsep)
        monkeypatch.syspath_prepend(LIBRARIES.split(os.pathsep)[1])
        yield wandb


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def log(folder, steps, loss=1.0, *, leaves=False):
    files = Segments(folder, "training-{}.jsonl", HEADER)
    for step in steps:
        files.write(Point(time.time(), step, {"loss": loss}).line() + Point(time.time(), step, {"rate": 0.1}).line())
    if leaves:
        files.write(Point(time.time(), steps[-1], {}).line())


def attempt(tmp_path, name):
    job = Job(init=NAMES, stored=str(tmp_path / "curves/one"), live=str(tmp_path / name))
    return Sender(job, tmp_path / f"{name}-sender")


def run_in(tmp_path, **changes):
    run = dataclasses.replace(two_pods(), artifacts=Artifacts(folder=str(tmp_path)), wandb=Names(project="p"))
    return dataclasses.replace(run, **changes)


def test_points_of_format_1_are_read_up_to_a_line_that_was_cut():
    stored = b'{"format": 1}\n[1799094000.5,7,{"lm loss":2.5}]\n[1799094001.5,7,{}]\n[1799094002.5,8,{"lm lo'
    assert list(points_in(stored)) == [Point(1799094000.5, 7, {"lm loss": 2.5}), Point(1799094001.5, 7, {})]


@pytest.mark.thorough
def test_scores_out_of_order_and_of_two_phases_are_one_series(tmp_path, server):
    first, second = (run_in(tmp_path / "phases" / name, tensorboard=True, wandb=Names()) for name in "ab")
    scores.add_scores(first, Experiment(id="one", phase="a"), {20: {"arc": 0.5}, 15: {"arc": 0.125}})
    scores.add_scores(second, Experiment(id="one", phase="b", step_offset=20), {5: {"arc": 0.75}})
    scores.add_scores(first, Experiment(id="one", phase="a"), {20: {"arc": 0.5}, 10: {"arc": 0.25}})  # 15 is withdrawn
    assert tensorboard(tmp_path / "tensorboard") == {"scores": {"scores/arc": [[10, 0.25], [20, 0.5], [25, 0.75]]}}


def test_scores_that_cannot_be_written_raise_nothing(tmp_path, capsys):
    (tmp_path / "curves").touch()
    scores.add_scores(run_in(tmp_path), Experiment(id="one"), {1: {"arc": 0.5}})
    assert "warning" in capsys.readouterr().out


def test_a_log_is_followed_through_a_segment_that_is_deleted(tmp_path):
    tail, first = wandb_sender._Tail(tmp_path, "log-*"), tmp_path / "log-0"
    first.write_bytes(b"one\ntw")
    assert list(tail.lines()) == [b"one"]
    with first.open("ab") as file:
        file.write(b"o\n")
    first.unlink()
    (tmp_path / "log-1").write_bytes(b"three\n")
    assert (list(tail.lines()), list(tail.lines())) == ([b"two", b"three"], [])


@pytest.mark.thorough
def test_a_key_may_end_in_a_newline(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", f"{KEY}\n")
    log(tmp_path / "live", [1])
    assert attempt(tmp_path, "live").stop(200) and server.series("loss") == [(1, 1.0)]


@pytest.mark.thorough
def test_scores_join_a_trainer_that_is_writing(tmp_path, server):
    stored = tmp_path / "curves/one"
    log(stored, [1, 2])  # by an attempt that never reached W&B
    trainer = attempt(tmp_path, "live")
    log(tmp_path / "live", [2, 3], 0.5)
    until(lambda: server.runs and len(server.series("loss")) == 4)
    scores.add_scores(run_in(tmp_path), Experiment(id="one"), {1: {"arc": 0.25}})
    assert server.runs["one"]["exits"] == []
    log(tmp_path / "live", [4], 0.5)
    assert trainer.stop(200)
    assert server.series("loss") == [(1, 1.0), (2, 1.0), (2, 0.5), (3, 0.5), (4, 0.5)]
    assert [step for step, _ in server.series("rate")] == [1, 2, 2, 3, 4]
    assert (server.series("scores/arc"), server.runs["one"]["exits"]) == ([(1, 0.25)], [0])


@pytest.mark.thorough
def test_what_the_last_attempt_could_not_send_goes_with_the_scores(tmp_path, server):
    log(tmp_path / "curves/one", [1, 2])
    assert attempt(tmp_path, "first").stop(200)
    log(tmp_path / "curves/one", [3], leaves=True)
    scores.add_scores(run_in(tmp_path), Experiment(id="one"), {3: {"arc": 0.5}})
    scores.add_scores(run_in(tmp_path), Experiment(id="one"), {3: {"arc": 0.5}, 1: {"arc": 0.25}})
    assert [step for step, _ in server.series("loss")] == [1, 2, 3]
    assert server.series("scores/arc") == [(3, 0.5), (1, 0.25)]
    assert server.runs["one"]["exits"] == [0, 0, 0]
    # The client sends a row's summary before the row, and may be killed between the two.
    rows = [row for row in server.runs["one"]["history"] if "loss" in row]
    assert [row["logged_at/training"] for row in rows] == [0, *(row["_timestamp"] for row in rows[:-1])]


@pytest.mark.thorough
@pytest.mark.parametrize("fault", [401, 503, "hang", "refused"])
def test_nothing_waits_for_an_outage_and_the_next_attempt_catches_up(tmp_path, server, fault, monkeypatch, capfd):
    server.fault = fault
    with socket.socket() as unheard, monkeypatch.context() as patch:
        unheard.bind(("127.0.0.1", 0))
        if fault == "refused":
            patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        first = attempt(tmp_path, "curves/one")
        log(tmp_path / "curves/one", [1, 2])
        until(lambda: server.turned_away or fault == "refused")
        assert not first.stop(10)
    server.fault = None
    log(tmp_path / "live", [3])
    assert attempt(tmp_path, "live").stop(200)
    assert [step for step, _ in server.series("loss")] == [1, 2, 3]
    assert KEY not in "".join(capfd.readouterr())


@pytest.mark.thorough
@pytest.mark.parametrize("at_start", [True, False])
def test_an_attempt_catches_up_once_an_outage_is_over(tmp_path, server, at_start):
    server.fault = 401 if at_start else None
    log(tmp_path / "live", [1])
    sender = attempt(tmp_path, "live")
    if not at_start:
        until(lambda: server.runs and server.series("loss"))
        server.fault = 503
    log(tmp_path / "live", [2])
    until(lambda: server.turned_away)
    server.fault = None
    until(lambda: server.runs and len(server.series("loss")) == 2)
    assert sender.stop(200, failed=True)
    assert (server.series("loss"), server.runs["one"]["exits"]) == ([(1, 1.0), (2, 1.0)], [1])


@pytest.mark.thorough
def test_offline_attempts_leave_runs_of_one_id_and_no_key(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    log(tmp_path / "live", [1])
    job = Job(init=NAMES, live=str(tmp_path / "live"), offline_folder=str(tmp_path / "output"))
    assert Sender(job, tmp_path / "sender").stop(200)
    (stored,) = tmp_path.glob("output/wandb/offline-run-*-one/run-one.wandb")
    assert b"logged_at/training" in stored.read_bytes() and b"rate" in stored.read_bytes() and not server.received
    assert not [
        path for path in (tmp_path / "output").rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ]


@pytest.mark.thorough
def test_nemo2_goes_offline_if_its_key_is_refused_and_takes_the_users_id(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    server.fault = 401
    program = (
        "import wandb; from pilothouse_pod.engines.nemo2.train import guard_wandb; guard_wandb('output');"
        "wandb.init(project='p', id='one', resume='allow', dir='.').finish()"
    )
    runtime = os.path.dirname(wandb_sender.__file__) + "/../../.."
    env = os.environ | {"PYTHONPATH": os.pathsep.join([runtime, LIBRARIES])}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=env, check=True)
    assert server.turned_away and list(tmp_path.glob("output/wandb/offline-run-*-mine"))
