"""What reaches the artifact folder, and when."""

import os
import time
from pathlib import Path

import psutil
import pytest

from pilothouse_pod.node import processes
from pilothouse_pod.node.timed_subprocess import TimedSubprocess
from pilothouse_pod.records.artifact_format import StartId
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.telemetry import pod_log
from pilothouse_pod.telemetry import publisher as publishing
from pilothouse_pod.telemetry.pod_log import PodLog
from pilothouse_pod.telemetry.publisher import Publisher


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


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Rig:
    """A publisher whose rounds the test starts, and the folders that it copies between."""

    def __init__(self, root, monkeypatch):
        self.log, start = PodLog(Redactor({}), root / "spool"), StartId(0.0, "workload", 0, "job", "pod")
        self.folder, self.output = root / "out" / start.folder, root / "output"
        self.output.mkdir()
        self.looks = self.errands = 0
        self.publisher = Publisher(root / "out", start, self.log, self.output, self.records)
        monkeypatch.setattr(publishing, "TimedSubprocess", self.errand)

    def records(self):
        self.looks += 1
        return {"start.json": b"{}"}

    def errand(self, *arguments):
        self.errands += 1
        return TimedSubprocess(*arguments)

    def round(self):
        looks = self.looks
        self.publisher.wake()
        until(lambda: self.looks > looks)


@pytest.fixture
def rig(tmp_path, monkeypatch, capfd):
    made = Rig(tmp_path, monkeypatch)
    yield made
    made.publisher.close()


def test_a_silent_pod_does_not_touch_the_mount(rig):
    rig.log.say("hello")
    rig.publisher.start(0.001)
    until(lambda: rig.looks > 20)
    assert rig.errands == 1
    assert (rig.folder / "log-000000.txt").read_text().endswith("hello\n")


def test_a_pod_that_nobody_follows_skips_periods_but_not_a_call(rig):
    periods = []
    rig.publisher.start(0.001, lambda: periods.append(rig.looks))
    until(lambda: rig.looks > 2)
    assert periods.count(1) == periods.count(2) == publishing.SELDOM
    rig.publisher.close()
    rig.publisher = Publisher(rig.folder, StartId(0.0, "a", 0, "b", "c"), rig.log, rig.output, rig.records)
    rig.publisher.start(3600, lambda: False)
    rig.log.say("it failed")
    rig.round()
    until(lambda: any("it failed" in path.read_text() for path in rig.folder.glob("pods/*/*/log-*")))


def test_a_large_file_that_changes_in_every_round_is_published_less_often(rig, monkeypatch):
    monkeypatch.setattr(publishing, "_BYTES_A_ROUND", 1000)
    (rig.output / "events").write_bytes(bytes(3000))

    def growing():
        with (rig.output / "events").open("ab") as file:
            file.write(b"x")
        return rig.records()

    rig.publisher = Publisher(rig.folder, StartId(0.0, "a", 0, "b", "c"), rig.log, rig.output, growing)
    rig.publisher.start(0.001)
    until(lambda: rig.looks > 12 and list(rig.folder.glob("pods/*/*/files/events")))
    assert [path.stat().st_size > 3000 for path in rig.folder.glob("pods/*/*/files/events")] == [True]
    assert rig.errands <= 1 + rig.looks / 4


def test_a_folder_that_vanished_gets_everything_again(rig):
    (rig.output / "config").write_text("x")
    rig.publisher.start(3600)
    rig.round()
    rig.round()
    until((rig.folder / "files/config").exists)
    rig.folder.rename(rig.folder.with_name("gone"))
    rig.log.say("more")
    rig.publisher.close()
    assert {path.name for path in rig.folder.rglob("*")} == {"start.json", "log-000000.txt", "files", "config"}


def test_a_write_that_never_returns_is_given_up_at_exit_and_is_no_part_of_the_launcher(rig, monkeypatch):
    monkeypatch.setattr(publishing, "STALL_S", 0.1)
    rig.folder.mkdir(parents=True)
    os.mkfifo(rig.folder / ".pod.part")
    before, others = processes.descendants(), set(psutil.Process().children())
    rig.publisher.start(3600)
    until(lambda: set(psutil.Process().children()) - others)
    (stuck,) = set(psutil.Process().children()) - others
    assert processes.descendants() <= before
    until(lambda: stuck.num_fds() <= 5)  # none of ours
    rig.publisher.close()
    assert "no answer" in rig.publisher.error
    until(lambda: not stuck.is_running())


@pytest.mark.parametrize(("work", "error"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(9), "was killed")])
def test_a_subprocess_that_raises_or_dies_reports_that_after_its_values(work, error):
    heard = []
    assert TimedSubprocess(lambda tell: (tell("first"), work()), heard.append, heard.append).wait(60)
    assert heard[0] == "first" and error in heard[1]


def test_a_file_that_grows_faster_than_it_waits_is_still_published(rig, monkeypatch):
    monkeypatch.setattr(publishing, "_BYTES_A_ROUND", 10)

    def growing():
        with (rig.output / "events").open("ab") as file:
            file.write(bytes(20))
        return rig.records()

    rig.publisher = Publisher(rig.folder, StartId(0.0, "a", 0, "b", "c"), rig.log, rig.output, growing)
    rig.publisher.start(0.001)
    until(lambda: list(rig.folder.glob("pods/*/*/files/events")))
    assert not rig.publisher.error


def test_the_log_does_not_wait_for_a_file_that_is_stuck_and_that_file_is_tried_again(rig, monkeypatch):
    (rig.folder / "files").mkdir(parents=True)
    os.mkfifo(rig.folder / "files/.pod.part")
    (rig.output / "profile").write_text("x")
    rig.publisher.start(0.001)
    until(lambda: rig.errands == 2)
    rig.log.say("still here")
    until((rig.folder / "log-000000.txt").exists)
    assert not (rig.folder / "files/profile").exists()
    with monkeypatch.context() as patch:
        patch.setattr(publishing, "WRITE_STALL_S", 1)
        until(lambda: "no answer" in rig.publisher.error)
        (rig.folder / "files/.pod.part").unlink()
        until((rig.folder / "files/profile").exists)


@pytest.mark.parametrize("broken", [(Rig, "records"), (Path, "lstat"), (Path, "rglob")])
def test_a_part_that_cannot_be_listed_does_not_cost_the_log(tmp_path, monkeypatch, capfd, broken):
    def refuse(*_):
        raise PermissionError("not for you")

    with monkeypatch.context() as patch:
        patch.setattr(*broken, refuse)
        rig = Rig(tmp_path, monkeypatch)
        (rig.output / "file").touch()
        rig.log.say("last words")
        rig.publisher.start(3600)
        rig.publisher.close()
    assert "last words" in (rig.folder / "log-000000.txt").read_text()
    assert rig.publisher.error == "not for you"
