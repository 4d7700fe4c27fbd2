"""What the smoke trainer accepts, and how it refuses the rest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pilothouse.paths import RUNTIME
from pilothouse_pod.engines.smoke.config import KEYS, parse
from pilothouse_pod.records.exit_codes import ConfigError


def test_overrides_follow_hydras_spelling() -> None:
    config = parse(
        ["rng.seed=bad", "+rng.seed=7", "++logger.note=a=b $(c)", "checkpoint.save=x", "checkpoint.save=null"]
    )
    assert (config.seed, config.note, config.save) == (7, "a=b $(c)", None)
    assert "logger.note" in KEYS


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.num_layer=2", "not a key.*model.num_layers"),
        ("--steps", "write key=value"),
        ("train.train_iters=ten", "'ten'.*whole number"),
        ("train.train_iters=0", "1 or more"),
        ("train.train_iters=null", "1 or more"),
        ("optimizer.lr=nan", "number of 0 or more"),
        ("optimizer.min_lr=1", "must not exceed optimizer.lr"),
        ("mixed_precision=fp8", "one of fp32, bf16"),
        ("train.exit_signal_handler=maybe", "true or false"),
        ("checkpoint.most_recent_k=0", "-1 to keep all"),
        ("checkpoint.save=", "a path"),
        ("dist.distributed_timeout_minutes=0", "above 0"),
        ("model.tensor_model_parallel_size=8", "model.num_query_groups=4 must be a multiple"),
        ("model.pipeline_model_parallel_size=3", "model.num_layers=4 must be a multiple"),
        ("model.hidden_size=24", "odd size"),
        ("model.seq_length=4", "16 or more"),
        ("train.task=sft dataset.root=d", "needs checkpoint.pretrained_checkpoint"),
        ("train.task=lora checkpoint.pretrained_checkpoint=c", "needs .* dataset.root"),
        ("dataset.root=d", "only read by sft and lora"),
    ],
)
def test_bad_override_is_refused(words: str, message: str) -> None:
    with pytest.raises(ConfigError, match=message):
        parse(words.split())


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        ("train.py", "typo=1", "'typo' is not a key"),
        ("train.py", "model.tensor_model_parallel_size=2", "must divide 3 ranks"),
        ("train.py", "train.global_batch_size=16", "use a multiple of 6"),
        (
            "train.py",
            "train.global_batch_size=6 train.task=sft checkpoint.pretrained_checkpoint=c dataset.root=d",
            "run the data stage",
        ),
        ("stages.py", "convert out", "import|data"),
        ("stages.py", "import out typo=1", "'typo' is not a key"),
    ],
)
def test_refusal_is_one_line_and_needs_no_torch(tmp_path: Path, script: str, words: str, message: str) -> None:
    # -S hides site-packages, and torch with it.
    result = subprocess.run(
        [sys.executable, "-S", RUNTIME / "engines/smoke" / script, *words.split()],
        env=os.environ | {"PYTHONPATH": str(RUNTIME.parent), "WORLD_SIZE": "3"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert line.startswith("smoke: invalid configuration: ")
    assert message in line
