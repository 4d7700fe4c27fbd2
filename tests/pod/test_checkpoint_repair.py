"""Readying a Megatron folder for a resume."""

import zipfile

import pytest

from pilothouse_pod.checkpoints import megatron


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


def test_repair_refuses_to_start_afresh_when_the_checkpoints_are_gone(tmp_path):
    (tmp_path / megatron.TRACKER).write_text("10")
    with pytest.raises(ValueError, match="names no complete checkpoint"):
        list(megatron.repair(tmp_path))
