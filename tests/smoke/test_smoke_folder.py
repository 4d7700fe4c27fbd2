"""The rules of a checkpoint folder: what counts as complete, and what may be removed."""

from pathlib import Path

import pytest

from pilothouse_pod.engines.smoke.folder import TRACKER, CheckpointFolder
from pilothouse_pod.records.exit_codes import ConfigError


def write(folder: CheckpointFolder, step: int, *, commit: bool = True) -> None:
    folder.clear(step)
    folder.path(step).mkdir(parents=True)
    (folder.path(step) / ".metadata").touch()
    if commit:
        folder.commit(step, b"state")


def test_folder_with_nothing_committed_has_no_latest(tmp_path: Path) -> None:
    folder = CheckpointFolder(tmp_path / "missing")
    assert folder.latest() is None
    write(folder, 5, commit=False)
    assert folder.latest() is None


def test_interrupted_overwrite_of_the_tracked_step_falls_back(tmp_path: Path) -> None:
    folder = CheckpointFolder(tmp_path)
    write(folder, 5)
    write(folder, 10)
    write(folder, 10, commit=False)
    assert folder.latest() == 5
    assert (tmp_path / "set-aside/step-10-replaced/train_state.pt").exists()


@pytest.mark.parametrize(("keep", "left"), [(-1, [1, 2, 3, 4]), (1, [3, 4]), (2, [2, 3, 4])])
def test_half_written_folder_does_not_count_among_those_kept(tmp_path: Path, keep: int, left: list[int]) -> None:
    folder = CheckpointFolder(tmp_path)
    for step in (1, 2, 3, 4):
        write(folder, step, commit=step != 3)
    folder.prune(4, keep)
    assert sorted(tmp_path.glob("iter_*")) == [folder.path(step) for step in left]


def test_garbled_tracker_is_refused(tmp_path: Path) -> None:
    (tmp_path / TRACKER).write_text("soon")
    with pytest.raises(ConfigError, match="iteration number"):
        CheckpointFolder(tmp_path).latest()


def test_pruning_follows_no_link(tmp_path: Path) -> None:
    other, folder = CheckpointFolder(tmp_path / "other"), CheckpointFolder(tmp_path / "ours")
    write(other, 1)
    write(folder, 2)
    folder.path(1).symlink_to(other.path(1))
    folder.prune(2, 1)
    assert other.latest() == 1
