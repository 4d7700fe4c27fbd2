"""A flipped bit anywhere in a checkpoint that torch wrote is found, at rest and before it is used."""

import random
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.distributed import checkpoint as dcp

from pilothouse.clients.storage import open_storage
from pilothouse.status.checkpoints import list_checkpoints
from pilothouse_pod.checkpoints import checksums
from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.records.checkpoint_files import SUMS_FILE
from support.checkpoint_folders import Trained, files_of, write
from support.commands import cli
from support.loopback_bucket import LoopbackBucket

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")
FILES = ("__0_0.distcp", "__0_1.distcp", ".metadata", "metadata.json", "train_state.pt", "run_config.yaml", SUMS_FILE)


def state(seed):
    torch.manual_seed(seed)
    return {"large": torch.rand(1200, 500), "small": torch.rand(3), "half": torch.rand(9).bfloat16(), "step": seed}


def save(trained, step):
    trained.tell(JournalEntry("saving", step))
    place = trained.store.at(step).path
    dcp.save(state(step), storage_writer=dcp.FileSystemWriter(place, thread_count=2))
    write(each for each in files_of(trained.folder, step) if each[0].name not in ("__1_0.distcp", *FILES[:3]))
    trained.tell(JournalEntry("saved", step))
    return place


def loaded(place):
    found = state(0)
    dcp.load(found, checkpoint_id=place)
    return found


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


@pytest.fixture
def trained(tmp_path):
    assert checksums.install()
    trained = Trained(tmp_path / "checkpoints")
    for step in (10, 20):
        save(trained, step)
    return trained


def test_what_was_saved_is_loaded_and_read_once(trained, monkeypatch):
    monkeypatch.setattr(checksums, "check", mock.Mock(wraps=checksums.check))
    torch.testing.assert_close(loaded(trained.store.at(20).path), state(20), rtol=0, atol=0)
    assert checksums.check.call_count == 3  # the small ones


@pytest.mark.parametrize("name", FILES)
def test_a_flipped_bit_is_found(trained, name):
    path = trained.store.at(20).path / name
    bits = 8 * path.stat().st_size
    for bit in (0, bits - 1, *random.Random(name).sample(range(bits), 12)):
        flip(path, bit)
        rows = list_checkpoints(open_storage(trained.folder), verify=True)
        assert [(row.verified, row.damaged) for row in rows] == [(True, False), (False, True)], bit
        if name.endswith(".distcp"):
            with pytest.raises(dcp.CheckpointException, match="ChecksumError"):
                loaded(path.parent)
        else:
            assert not trained.store.at(20).sound, bit
        flip(path, bit)


def test_a_shard_of_another_step_is_found(trained):
    shutil.copy(trained.folder / "iter_0000010/__0_0.distcp", trained.folder / "iter_0000020")
    with pytest.raises(dcp.CheckpointException, match="ChecksumError"):
        loaded(trained.store.at(20).path)


def test_a_step_that_is_saved_again_gets_new_checksums(trained):
    save(trained, 20)
    assert trained.begin().step == 20 and SUMS_FILE in trained.store.at(20).sizes


def test_the_command_verifies_a_bucket_and_fails_on_damage(trained, monkeypatch):
    trained.save(30)  # as an earlier release did
    with LoopbackBucket(trained.folder.parent) as bucket:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.url)
        assert cli("checkpoints", "gs://runs/checkpoints", "--verify").code == 0
        flip(trained.folder / "iter_0000020/__0_1.distcp", 4000)
        listed, read = (cli("checkpoints", "gs://runs/checkpoints", "--json", *flag) for flag in ([], ["--verify"]))
    assert (listed.code, [row["verified"] for row in listed.json]) == (0, [True, False])
    assert (read.code, [(row["damaged"], row["verified"]) for row in read.json]) == (1, [(True, False), (False, False)])


@pytest.mark.thorough
def test_torch_alone_loads_it_and_sha256sum_reads_our_file(trained):
    place = trained.store.at(20).path
    code = "import sys, torch.distributed.checkpoint as c; s = {'step': 0}; c.load(s, checkpoint_id='.'); print(s)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=place, text=True) == "{'step': 20}\n"
    assert subprocess.check_output(["sha256sum", "-c", SUMS_FILE], cwd=place, text=True).count("OK") == 4
