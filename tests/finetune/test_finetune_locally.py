"""`smoke-finetune` through the local runner: real pods' commands, real torchrun, real weights."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from pilothouse.local.runner import run_locally
from pilothouse.values.recipes import request_for
from pilothouse_pod.records.artifact_format import StartId
from pilothouse_pod.telemetry.steps import Step, read_events

pytestmark = pytest.mark.thorough


def fine_tune(out, **values):
    values = {"workload.gpus": 1} | {f"training.{key.replace('__', '.')}": value for key, value in values.items()}
    return run_locally(request_for("smoke-finetune", "local").with_values(values), out)


def stages_of(out):
    starts = [StartId.of(str(path.relative_to(out))) for path in out.glob("pods/*/*")]
    return [start.stage for start in sorted(starts)]


def log(out, stage):
    return b"".join(path.read_bytes() for path in sorted(out.glob(f"pods/{stage}-*/*/log-*")))


def losses(out):
    return [step.loss for step in read_events(log(out, "train")) if isinstance(step, Step) and step.loss is not None]


def weights(folder, scratch):
    dcp_to_torch_save(max(folder.glob("iter_*")), scratch / "whole.pt")
    stored = torch.load(scratch / "whole.pt", weights_only=True)
    return {name: tensor for name, tensor in stored.items() if name.startswith("model.")}


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    out = tmp_path_factory.mktemp("sft") / "run"
    assert fine_tune(out, checkpoint__interval=20).succeeded
    return out


@pytest.fixture(scope="module")
def lora(sft, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora") / "run"
    assert fine_tune(out, task="lora", checkpoint__interval=20, finetune__folder=str(sft / "finetune")).succeeded
    return out


def test_the_stages_run_in_order_and_each_does_its_work(sft):
    assert stages_of(sft) == ["import", "data", "train"]
    assert b"pre-trained a base model" in log(sft, "import")
    assert b"packed 1024 examples" in log(sft, "data")
    assert losses(sft)[-1] < losses(sft)[0] / 2


def test_a_second_run_skips_the_finished_stages_and_starts_from_the_same_weights(sft, lora):
    for stage in ("import", "data"):
        assert f"stage {stage} is skipped".encode() in log(lora, stage)
    assert losses(lora)[0] == pytest.approx(losses(sft)[0])


def test_lora_leaves_the_base_weights_unchanged_and_sft_does_not(sft, lora, tmp_path):
    base = weights(next(sft.glob("finetune/weights/*")), tmp_path)
    adapted, tuned = (weights(out / "checkpoints", tmp_path) for out in (lora, sft))
    assert base
    assert all(torch.equal(adapted[name], base[name]) for name in base)
    assert not any(torch.equal(tuned[name], base[name]) for name in base)
    assert adapted.keys() > base.keys()
    assert losses(lora)[-1] < losses(lora)[0]


def test_a_failed_import_ends_the_run_without_a_restart(tmp_path):
    (tmp_path / "a file").touch()
    outcome = fine_tune(tmp_path / "run", mode="train", finetune__folder=str(tmp_path / "a file"))
    assert not outcome.succeeded
    assert stages_of(tmp_path / "run") == ["import"]
    assert b"invalid configuration" in log(tmp_path / "run", "import")
