"""The checkpoint that a run starts from stays for as long as that run needs it, and no longer."""

import json
import time
from dataclasses import replace

import pytest

from pilothouse_pod.checkpoints import adapter_base, holding, readers
from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.checkpoints.store import CheckpointStore
from pilothouse_pod.records import holds
from pilothouse_pod.spec.run import Export
from support.checkpoint_folders import Trained
from support.commands import cli

DAY_S = 86400


@pytest.fixture
def parent(tmp_path):
    return Trained(tmp_path / "parent").save(10, 20)


def child_of(parent, key="load_from", name="child", source="iter_0000010", **fields):
    child = Trained(parent.folder.with_name(name), **{key: str(parent.folder / source)}, branch=key == "load_from")
    child.run = replace(child.run, name=name, steps=100, **fields)
    return child


def start(child, trains=False):
    return holding.take(child.store, child.run, child.said.append, trains=trains)


def later(monkeypatch, days):
    now = time.time() + days * DAY_S
    monkeypatch.setattr(time, "time", lambda: now)


def test_it_outlasts_weeks_in_the_queue_and_goes_once_the_branch_can_do_without(parent, monkeypatch):
    child = child_of(parent)
    assert not start(child)
    later(monkeypatch, 29)
    assert parent.save(30, 40).steps == [10, 30, 40] and "child" in parent.said[-1]
    child.save(11)  # which may yet be rejected
    later(monkeypatch, 29)
    assert parent.save(50).steps == [10, 40, 50]
    child.save(12)
    assert parent.save(60).steps == [50, 60]


@pytest.mark.parametrize(("step", "entries"), [(100, []), (11, [JournalEntry("reproduced", 11)])])
def test_one_checkpoint_is_enough_if_it_is_the_last_or_has_been_proved(parent, step, entries):
    start(child := child_of(parent))
    child.save(step).tell(*entries)
    assert not start(child) and parent.save(30).steps == [20, 30]


def test_a_base_stays_until_the_export_has_succeeded(parent):
    start(child := child_of(parent, "pretrained", export=Export(folder="/export")))
    child.save(10, 20, 100)
    holding.settle(child.store, child.run, exported=False)
    assert parent.save(30).steps == [10, 20, 30]
    holding.settle(child.store, child.run, exported=True)
    assert parent.save(40).steps == [30, 40]


@pytest.mark.parametrize(("task", "left"), [("lora", [20, 50, 60]), ("dpo", [20, 50, 60]), ("sft", [50, 60])])
def test_of_a_whole_folder_only_the_checkpoint_that_training_began_on_is_held(parent, task, left):
    child = child_of(parent, "pretrained", source="", task=task)
    start(child)
    assert not holds.holds_in(readers.records_of(parent.folder / "any"))
    start(child, trains=True)
    child.begin()
    child.save(1, 2)
    parent.save(30, 40)
    start(child, trains=True)
    child.begin()
    assert parent.save(50, 60).steps == left


def test_dpo_begins_on_the_checkpoint_that_is_held_and_can_go_on_without_it(parent):
    child = child_of(parent, "pretrained", source="", task="dpo")
    child.begin()
    parent.save(30)
    assert adapter_base.base_of(child.run, child.store.ledger()) == f"{parent.folder}/iter_0000020"
    child.save(1)
    parent.save(40)
    assert (child.begin().step, adapter_base.base_of(child.run, child.store.ledger())) == (1, "")


def test_the_hold_of_a_run_that_is_gone_is_listed_and_lapses_with_a_warning(parent, monkeypatch):
    start(child_of(parent))
    start(child_of(parent, name="other", source="iter_0000020"))
    assert [row["held_for"] for row in cli("checkpoints", parent.folder, "--json").json] == [["child"], ["other"]]
    assert "held for child" in cli("checkpoints", parent.folder).out
    assert cli("checkpoints", parent.folder, "--release", "nobody").code == 2
    assert cli("checkpoints", parent.folder, "--release", "other").code == 0
    assert parent.save(30, 40).steps == [10, 30, 40]
    later(monkeypatch, 31)
    assert parent.save(50).steps == [40, 50] and parent.said[-1].startswith("warning")


@pytest.mark.parametrize("moment", ["chosen", "announced", "deleted"])
def test_a_branch_that_comes_during_the_pruning_has_its_start_or_is_refused(parent, monkeypatch, moment):
    child, answers, is_being_read, delete = child_of(parent), [], readers.is_being_read, CheckpointStore.delete

    def arrive(now):
        if now == moment and not answers:
            answers.append(start(child))

    monkeypatch.setattr(readers, "is_being_read", lambda path: arrive("chosen") or is_being_read(path))
    monkeypatch.setattr(CheckpointStore, "delete", lambda *both: arrive("announced") or delete(*both))
    parent.save(30)
    arrive("deleted")
    assert (bool(answers[0]), 10 in parent.steps) == ((False, True) if moment == "chosen" else (True, False))
    assert bool(list(parent.folder.glob(".pilothouse/hold-*"))) == (moment == "chosen")
    assert not list(parent.folder.glob(".pilothouse/pruning-*"))


def test_after_the_parent_has_gone_back_the_start_stays_aside_and_is_not_mistaken_for_the_new_one(parent):
    parent.begin(keep=9)
    parent.save(30, 40, 50)
    start(child := child_of(parent, source="iter_0000020"))
    parent.begin(step=10)
    assert "step-20-later" in parent.save(20).aside and len(parent.aside) == 4
    assert "saved that step again" in start(child)


def test_an_earlier_release_finds_a_milestone_for_as_long_as_any_branch_needs_it(parent):
    (parent.folder / ".pilothouse/run.json").write_text('{"format": 1, "name": "old", "settings": {"steps": "90"}}')
    children, record = [child_of(parent, name=name) for name in "ab"], parent.folder / ".pilothouse/save-10.json"
    before = json.loads(record.read_text())
    for child in children:
        start(child)
    for child in children:
        assert json.loads(record.read_text()) == before | {"milestone": True}
        child.save(100)
    assert json.loads(record.read_text()) == before


def test_a_folder_that_cannot_be_written_warns_and_stops_nothing(parent, monkeypatch):
    def refuse(*_):
        raise PermissionError("read-only")

    monkeypatch.setattr(readers, "write_whole", refuse)
    assert not start(child := child_of(parent)) and child.said[0].startswith("warning")
