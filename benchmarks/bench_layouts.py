"""What it costs to be able to resume under another layout, on the real Megatron-Bridge with two ranks on CPUs.

It needs the library: `pilothouse install-bridge`.
"""

import json
import re
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

from harness import Figure

from pilothouse.clients.request import Request
from pilothouse.report.build import report_for
from pilothouse.values.models import with_model
from support.launchers import run_request

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "vocab_size": 4096,
    "max_position_embeddings": 32,
}


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        ordinary, reshardable = (
            _stall_s(_train(folder, f"saves-{on}", 5, {"reshardable": on})) for on in (False, True)
        )
        start = {"loadFrom": str(folder / "saves-False/checkpoints")}
        same, other = (_load_s(_train(folder, f"tp-{tp}", 6, start, tp)) for tp in (1, 2))
    return [
        Figure(
            "Stall for a reshardable save", reshardable / ordinary, "x", None, f"{reshardable:.2f} s, {ordinary:.2f} s"
        ),
        Figure("Load under another TP", other / same, "x", None, f"{other:.2f} s against {same:.2f} s"),
    ]


def _train(folder: Path, name: str, steps: int, checkpoint: dict[str, Any], tp: int = 1) -> Path:
    training = {
        "mode": "train",
        "steps": steps,
        "globalBatchSize": 8,
        "sequenceLength": 32,
        "data": {"allowMock": True},
    }
    training |= {"checkpoint": {"interval": 1} | checkpoint, "parallelism": {"tp": tp}}
    values = {"platform": "local", "training": training, "workload.gpus": 2}
    run = run_request(with_model(Request(name="bench").with_values(values), str(folder / "config.json")), folder / name)
    assert run.outcome.succeeded, run.outcome.reason
    return folder / name


def _stall_s(out: Path) -> float:
    saving = report_for(str(out)).saving
    assert saving
    return saving.stall_s


def _load_s(out: Path) -> float:
    """From the first read until the checkpoint has given back the trainer's loss."""
    log = "".join(path.read_text() for path in sorted(out.glob("pods/workload-*/*/log-*.txt")))
    lines = ("loading distributed checkpoint", "gives back the trainer's loss")
    start, end = (datetime.fromisoformat(re.findall(rf"(?m)^(\S+) .*{line}", log)[0]) for line in lines)
    return (end - start).total_seconds()
