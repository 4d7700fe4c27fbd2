"""Megatron Core 0.21 saves in the background only through NVRx, whose writer has its own way to finish."""

import os
import subprocess
import sys

import pytest
from real_bridge import installed, python_path

SAVE_AND_LOAD = """
import sys
from pathlib import Path
import torch
from megatron.core import dist_checkpointing as checkpoints
from pilothouse_pod.checkpoints import checksums

folder = Path(sys.argv[1])
torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
assert checksums.install()

def state(values):
    return {"w": checkpoints.ShardedTensor.from_rank_offsets("w", values, (0, 0, 1))}

values = torch.arange(5000.0)
checkpoints.save(state(values), folder, async_sharded_save=True).execute_sync()
print("same", checkpoints.load(state(torch.zeros(5000)), folder)["w"].equal(values))
for file in folder.glob("*.distcp"):
    file.write_bytes(file.read_bytes().replace(values[9:12].numpy().tobytes(), bytes(12)))
checkpoints.load(state(torch.zeros(5000)), folder)
"""


@pytest.mark.thorough
def test_a_background_save_loads_and_damage_to_it_is_found(tmp_path):
    folders = [installed("newer-bridge"), installed("nvrx"), python_path(), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    done = subprocess.run([sys.executable, "-c", SAVE_AND_LOAD, tmp_path], env=env, capture_output=True, text=True)
    assert "same True" in done.stdout and "ChecksumError" in done.stderr, done.stderr[-3000:]
