"""A setting of 0 is shown and compared, though an earlier release left it out of its records."""

import dataclasses

import pytest

from pilothouse_pod.checkpoints import lineage
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.checkpoint_records import FOLDER
from pilothouse_pod.records.lineage import LINEAGE_FILE
from pilothouse_pod.spec import flat_settings, identity
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.settings import SETTINGS
from support.checkpoint_folders import Trained
from support.commands import cli
from support.made_runs import two_pods, write_attempt

UNSET_BY_DEFAULT = {each.name for each in dataclasses.fields(Run) if each.default is None}
ZEROS = {"min_learning_rate": 0.0, "warmup_steps": 0}


def test_every_setting_whose_default_is_not_0_shows_a_0():
    rows = [row for row in SETTINGS.values() if row.field in UNSET_BY_DEFAULT and row.kind in ("number", "whole")]
    assert len(rows) >= 5
    flat = settings(dataclasses.replace(two_pods(), **{row.field: 0 for row in rows}))
    assert {row.key: flat.get(row.key) for row in rows} == {row.key: "0" for row in rows}


def test_report_and_compare_show_a_floor_of_0(tmp_path):
    write_attempt(tmp_path / "a", two_pods(), range(1, 4))
    write_attempt(tmp_path / "b", two_pods("training.minLearningRate=0"), range(1, 4))
    data = cli("compare", tmp_path, "--json").json
    shown = data["runs"][1]["settings"]["minLearningRate"]
    assert (float(shown), data["differences"]) == (0, {"minLearningRate": [None, shown]})


def refused_once_finished(trained):
    return bool(identity.refusal(trained.run, trained.store.ledger(), {}, finished_step=10_000))


def periods(trained):
    return len(lineage.of_checkpoint(trained.run, trained.store.at(trained.steps[-1]).path).periods)


def test_a_run_whose_records_lack_its_zeros_resumes_with_no_difference(tmp_path):
    trained = Trained(tmp_path)
    trained.run = dataclasses.replace(trained.run, **ZEROS)
    with pytest.MonkeyPatch.context() as earlier_release:
        earlier_release.setattr(flat_settings, "_ZERO_IS_A_VALUE", ("weightDecay", "seed"))
        trained.begin()
    trained.store.write(dataclasses.replace(trained.store.ledger(), has_zeros=False))
    regime = trained.save(10).store.ledger().regime
    assert b"minLearningRate" not in jsonform.dump(trained.store.ledger())
    assert not refused_once_finished(trained)
    for step in (20, 30):
        trained.begin()
        assert not [line for line in trained.said if line.startswith("warning")]
        assert (trained.store.ledger().regime, periods(trained.save(step))) == (regime, 1)
    assert "minLearningRate" in (tmp_path / FOLDER / LINEAGE_FILE).read_text()


def test_a_change_to_0_is_a_difference(tmp_path):
    trained = Trained(tmp_path)
    trained.begin()
    trained.save(10).run = dataclasses.replace(trained.run, **ZEROS)
    assert refused_once_finished(trained)
    trained.begin()
    assert any("minLearningRate" in line for line in trained.said) and periods(trained.save(20)) == 2
