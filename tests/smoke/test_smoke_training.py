"""The smoke trainer under real torchrun, on gloo. Starting ranks is slow, so tests share runs."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from pilothouse.paths import RUNTIME
from pilothouse_pod.engines.smoke import logs
from pilothouse_pod.engines.smoke.checkpoints import read_state
from pilothouse_pod.engines.smoke.config import parse
from pilothouse_pod.engines.smoke.folder import TRACKER, TRAIN_STATE, CheckpointFolder
from pilothouse_pod.engines.smoke.trainer import learning_rate
from pilothouse_pod.records.exit_codes import ConfigError
from support import STARTUP

SMOKE = RUNTIME / "engines/smoke"
ENV = os.environ | {"PYTHONPATH": f"{RUNTIME.parent}:{STARTUP}", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
SHORT = ("train.train_iters=10", "train.micro_batch_size=8")
TP2_PP2 = ("model.tensor_model_parallel_size=2", "model.pipeline_model_parallel_size=2")

# Two steps of this model, saved by the first release. Never regenerate it; add a folder for each new format.
FORMAT_1 = Path(__file__).parent / "checkpoint_format_1"
FORMAT_1_MODEL = (
    "model.num_layers=1",
    "model.hidden_size=8",
    "model.ffn_hidden_size=8",
    "model.num_attention_heads=2",
    "model.num_query_groups=1",
    "model.vocab_size=16",
)
FORMAT_1_NEXT_LOSSES = {3: 2.672378, 4: 2.626194}


@contextmanager
def started(*command: object) -> Iterator[subprocess.Popen[str]]:
    argv = [sys.executable, *map(str, command)]
    with subprocess.Popen(argv, env=ENV, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun takes its ranks with it


def run(*command: object, status: int = 0) -> str:
    with started(*command) as process:
        log, _ = process.communicate(timeout=300)
    assert process.returncode == status, log
    return log


def torchrun(ranks: int) -> list[object]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", *flags, SMOKE / "train.py", *SHORT]


def losses(log: str) -> dict[int, float]:
    return {int(step): float(loss) for step, loss in re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", log)}


def weights(root: Path, scratch: Path) -> dict[str, torch.Tensor]:
    dcp_to_torch_save(root / f"iter_{int((root / TRACKER).read_text()):07d}", scratch / "whole.pt")
    stored = torch.load(scratch / "whole.pt", weights_only=True)
    return {name: tensor for name, tensor in stored.items() if name.startswith("model.")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("undisturbed")


@pytest.fixture(scope="module")
def undisturbed(saved: Path) -> str:
    return run(*torchrun(4), *TP2_PP2, f"checkpoint.save={saved}", "checkpoint.save_interval=4", "logger.note=a b=c")


@pytest.fixture
def cut_off(undisturbed: str, saved: Path, tmp_path: Path) -> Path:
    """The folder of a run that died while saving step 8."""
    root = Path(shutil.copytree(saved, tmp_path / "cut-off"))
    shutil.rmtree(root / "iter_0000010")
    (root / "iter_0000008" / TRAIN_STATE).unlink()
    (root / "iter_0000008/__9_0.distcp").write_text("left by a larger world")
    (root / TRACKER).write_text("4")
    return root


def test_loss_falls(undisturbed: str) -> None:
    assert losses(undisturbed)[10] < 0.5 * losses(undisturbed)[1]


def test_log_has_bridges_lines(undisturbed: str, saved: Path) -> None:
    lines = undisturbed.splitlines()
    step_time = r"Step Time : \d+\.\d\ds GPU utilization: \d+\.\dMODEL_TFLOP/s/GPU"
    iteration = (
        r" \[[\d-]{10} [\d:]{8}\] iteration        8/      10 \| consumed samples:          128 \|"
        r" elapsed time per iteration \(ms\): \d+\.\d \| learning rate: 5\.000000E-03 \| global batch size:    16 \|"
        r" lm loss: \d\.\d{6}E\+00 \| loss scale: 1\.0 \| grad norm: \d+\.\d{3} \|"
        r" number of skipped iterations:   0 \| number of nan iterations:   0 \|"
    )
    assert sum(bool(re.fullmatch(step_time, line)) for line in lines) == 10
    assert sum(bool(re.fullmatch(iteration, line)) for line in lines) == 1
    assert lines.count("note: a b=c") == 1
    assert f"saving checkpoint at iteration       4 to {saved} in torch_dist format" in lines
    assert f"  successfully saved checkpoint from iteration      10 to {saved}" in lines


def test_nan_loss_leaves_its_field_out() -> None:
    line = logs.iteration_line(parse([]), logs.StepResult(step=1, time_s=1, lr=0, loss=torch.nan, grad_norm=torch.nan))
    assert "lm loss" not in line
    assert "number of nan iterations:   1" in line


def test_learning_rate_warms_up_then_decays() -> None:
    config = parse(["optimizer.lr=3", "optimizer.min_lr=1", "scheduler.lr_decay_iters=6"])
    assert [learning_rate(config, step) for step in (1, 2, 4, 6, 99)] == pytest.approx([1.5, 3, 2, 1, 1])


def test_resume_is_exact_and_passes_over_a_half_written_checkpoint(undisturbed: str, cut_off: Path) -> None:
    saving = (f"checkpoint.save={cut_off}", "checkpoint.save_interval=4", "checkpoint.most_recent_k=2")
    log = run(*torchrun(4), *TP2_PP2, f"checkpoint.load={cut_off}", *saving)
    assert f"  successfully loaded checkpoint from {cut_off} at iteration 4" in log
    assert losses(log) == {step: loss for step, loss in losses(undisturbed).items() if step > 4}
    assert sorted(path.name for path in cut_off.iterdir()) == ["iter_0000008", "iter_0000010", TRACKER, "set-aside"]
    assert not (cut_off / "iter_0000008/__9_0.distcp").exists()


def test_resume_under_another_layout_until_the_exit_interval(undisturbed: str, cut_off: Path) -> None:
    folders = (f"checkpoint.load={cut_off}", f"checkpoint.save={cut_off}")
    log = run(*torchrun(4), "model.pipeline_model_parallel_size=4", *folders, "train.exit_interval=9")
    assert losses(log) == pytest.approx({step: losses(undisturbed)[step] for step in range(5, 10)}, abs=1e-4)
    assert (cut_off / TRACKER).read_text() == "9"


@pytest.fixture(scope="module")
def signalled(tmp_path_factory: pytest.TempPathFactory) -> tuple[str, Path]:
    """The log and folder of two ranks that check the network, then train until one of them gets SIGTERM."""
    root = tmp_path_factory.mktemp("signalled")
    endless = ("train.train_iters=100000", "train.micro_batch_size=2", "train.exit_signal_handler=true")
    folders = (f"checkpoint.save={root}", f"checkpoint.load={root}")
    with started(*torchrun(2), "dist.prove_network=gIB", *endless, *folders) as process:
        assert process.stdout is not None
        log = ""
        for line in process.stdout:
            log += line
            if 3 in losses(line):
                psutil.Process(process.pid).children()[-1].send_signal(signal.SIGTERM)
        assert process.wait() == 0, log
    return log, root


def test_the_network_check_reduces_before_training_and_proves_nothing_without_gpus(signalled: tuple[str, Path]) -> None:
    log, _ = signalled
    assert "the network check proved nothing: there are no GPUs, so gloo reduced 0.5 MiB" in log
    assert list(losses(log))[:2] == [1, 2]


def test_sigterm_on_one_rank_saves_and_stops_all(undisturbed: str, signalled: tuple[str, Path]) -> None:
    log, root = signalled
    assert "[exiting program after receiving SIGTERM.]" in log
    assert int((root / TRACKER).read_text()) == max(losses(log))
    # This run is data-parallel and the undisturbed one is not.
    assert losses(log)[3] == pytest.approx(losses(undisturbed)[3], abs=1e-4)


def test_format_1_checkpoint_still_resumes() -> None:
    log = run(SMOKE / "train.py", *FORMAT_1_MODEL, f"checkpoint.load={FORMAT_1}", "train.train_iters=4")
    assert losses(log) == pytest.approx(FORMAT_1_NEXT_LOSSES, abs=1e-5)


def test_checkpoint_of_another_shape_is_refused() -> None:
    log = run(SMOKE / "train.py", f"checkpoint.load={FORMAT_1}", status=2)
    assert re.search(r"^smoke: invalid configuration: .*model\.num_layers=1, not 4", log, re.MULTILINE)
    assert "Traceback" not in log


@pytest.mark.parametrize(("state", "message"), [({"format_version": 2}, "format 2.*upgrade"), ({}, "another trainer")])
def test_checkpoint_of_an_unknown_format_is_refused(tmp_path: Path, state: dict[str, int], message: str) -> None:
    folder = CheckpointFolder(Path(shutil.copytree(FORMAT_1, tmp_path / "copy")))
    torch.save(state, folder.path(2) / TRAIN_STATE)
    with pytest.raises(ConfigError, match=message):
        read_state(parse(FORMAT_1_MODEL), folder)


@pytest.fixture(scope="module")
def staged(tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("staged")
    run(SMOKE / "stages.py", "import", root / "base", *SHORT)
    run(SMOKE / "stages.py", "data", root / "data")
    return root


def fine_tune(task: str, staged: Path, out: Path) -> list[str]:
    inputs = [f"checkpoint.pretrained_checkpoint={staged / 'base'}", f"dataset.root={staged / 'data'}"]
    return [f"train.task={task}", *inputs, f"checkpoint.save={out}", f"checkpoint.load={out}"]


@pytest.mark.thorough
def test_lora_learns_and_leaves_base_weights_unchanged(staged: Path, tmp_path: Path) -> None:
    loss = losses(run(*torchrun(4), *TP2_PP2, *fine_tune("lora", staged, tmp_path / "out")))
    assert loss[10] < 0.9 * loss[1]
    base, tuned = weights(staged / "base", tmp_path), weights(tmp_path / "out", tmp_path)
    assert all(torch.equal(tuned[name], weight) for name, weight in base.items())
    adapters = tuned.keys() - base.keys()
    assert len(adapters) == 4 * 4 * 2
    assert all(".lora_" in name and tuned[name].any() for name in adapters)


@pytest.mark.thorough
def test_sft_starts_from_the_base_weights_and_resumes_from_its_own(staged: Path, tmp_path: Path) -> None:
    sft = (SMOKE / "train.py", *SHORT, *fine_tune("sft", staged, tmp_path / "out"))
    first = losses(run(*sft, "optimizer.lr=0", "train.train_iters=1"))
    torch.testing.assert_close(weights(tmp_path / "out", tmp_path), weights(staged / "base", tmp_path), rtol=0, atol=0)
    later = losses(run(*sft))
    assert min(later) == 2
    assert later[10] < 0.9 * first[1]
