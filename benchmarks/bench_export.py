"""The peak memory of an import, an export, an average and a check at ten times the layers, and their time.

Each runs in a process of its own, on the real Megatron-Bridge, with random weights. It needs 15 GB of disk.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import Figure, seconds

ROOT = Path(__file__).resolve().parents[1]
HIDDEN, VOCABULARY, EXPERTS, EXPERT_WIDTH, WIDTH = 2048, 32000, 12, 768, 5632
LAYERS = {"dense": 3, "MoE": 2}  # and ten times as many
ROUNDS = 3
AVERAGED = {"average": 3, "wide average": 30}  # checkpoints, which are all the same one


def measure() -> Iterator[Figure]:
    for kind, layers in LAYERS.items():
        jobs = ["import", "export", "average", "check", *(["merge"] if kind == "dense" else [])]
        few, many = _run_jobs(kind, layers, [*jobs, "wide average"], 1), _run_jobs(kind, 10 * layers, jobs, ROUNDS)
        wide, narrow = few["wide average"]["peak_gb"], few["average"]["peak_gb"]
        detail = f"{wide:.2f} GB against {narrow:.2f}"
        yield Figure(f"Memory at ten times the averaged checkpoints, {kind}", wide / narrow, "x", 1.2, detail)
        for job in jobs:
            small, large = few[job], many[job]
            name = {"check": "check of an export", "merge": "merged LoRA export"}.get(job, job) + f", {kind}"
            detail = f"{large['peak_gb']:.2f} GB for {large['model_gb']:.2f} GB of weights, against "
            detail += f"{small['peak_gb']:.2f} for {small['model_gb']:.2f}"
            yield Figure(f"Memory of the {name}", large["peak_gb"] / small["peak_gb"], "x", 1.2, detail)
            work_s, copy_s, start_s = large["work_s"], large["copy_s"], large["start_s"]
            detail = f"{work_s:.2f} s against {copy_s:.2f} s for a copy{' of each' if job in AVERAGED else ''}; "
            detail += f"{(work_s + start_s) / copy_s:.1f} x with {start_s:.1f} s of start-up; "
            detail += f"{large['cpu_ratio']:.1f} x in CPU time"
            yield Figure(f"Time of the {name}", work_s / copy_s, "x", None if job == "check" else 2, detail)


def _run_jobs(kind: str, layers: int, jobs: list[str], rounds: int) -> dict[str, dict[str, float]]:
    folders = [ROOT / "launcher/pilothouse/local/standins/startup", ROOT / ".tools/bridge", *sys.path]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "THP_MEM_ALLOC_ENABLE": "1"}
    results = {}
    with tempfile.TemporaryDirectory() as work:
        _write_source(Path(work, "source"), kind, layers)
        for job in jobs:
            argv = [sys.executable, __file__, job, work, str(rounds), str(time.time())]
            done = subprocess.run(argv, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-3000:]
            results[job] = json.loads(Path(work, "result.json").read_text())
    return results


def _shapes(kind: str, layers: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from ((f"{name}.weight", (VOCABULARY, HIDDEN)) for name in ("model.embed_tokens", "lm_head"))
    yield "model.norm.weight", (HIDDEN,)
    shapes: dict[str, tuple[int, ...]] = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes |= {f"self_attn.{part}_proj": (HIDDEN if part in "qo" else HIDDEN // 4, HIDDEN) for part in "qkvo"}
    networks = {"mlp": WIDTH}
    if kind == "MoE":
        networks = {f"mlp.experts.{n}": EXPERT_WIDTH for n in range(EXPERTS)}
        shapes |= {"mlp.gate": (EXPERTS, HIDDEN), "self_attn.q_norm": (128,), "self_attn.k_norm": (128,)}
    for name, width in networks.items():
        shapes |= {f"{name}.{part}_proj": (width, HIDDEN) for part in ("gate", "up")}
        shapes[f"{name}.down_proj"] = HIDDEN, width
    for layer in range(layers):
        yield from ((f"model.layers.{layer}.{name}.weight", shape) for name, shape in shapes.items())


def _write_source(folder: Path, kind: str, layers: int) -> None:
    import torch

    from pilothouse_pod.engines.hf_folder import write_model

    config: dict[str, Any] = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": layers}
    config |= {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "vocab_size": VOCABULARY, "head_dim": 128}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 4, "tie_word_embeddings": False}
    if kind == "MoE":
        config |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_experts": EXPERTS}
        config |= {"num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_WIDTH}
    numbers = torch.randn(VOCABULARY * HIDDEN).mul_(0.02).bfloat16()
    weights = [(name, numbers[: torch.Size(shape).numel()].view(shape)) for name, shape in _shapes(kind, layers)]
    folder.mkdir()
    write_model(folder, config, weights, weights)


def _write_adapter(work: Path) -> None:
    """As a fine-tune would save it, on every linear layer."""
    import yaml
    from megatron.bridge.peft.lora import LoRA
    from megatron.bridge.training.model_load_save import temporary_distributed_context
    from megatron.core import dist_checkpointing

    from pilothouse_pod.engines.bridge.model import model_without_weights, open_bridge, provider_of

    (folder := work / "adapter").mkdir()
    with temporary_distributed_context("gloo"):
        (model,) = LoRA(dim=32)(model_without_weights(provider_of(open_bridge(str(work / "source")))), training=False)
        tensors = {name: each for name, each in model.sharded_state_dict().items() if ".adapter." in name}
        dist_checkpointing.save(tensors, str(folder))
    config = yaml.safe_load((work / "import/iter_0000000/run_config.yaml").read_text())
    (folder / "run_config.yaml").write_text(yaml.safe_dump(config | {"peft": {"dim": 32}}))


def _action(job: str, work: Path) -> Callable[[], object]:
    """Imports what the job needs, which is its start-up."""
    from pilothouse_pod.engines import hf_losses

    if job == "check":
        from transformers import LlamaForCausalLM  # noqa: F401

        return lambda: hf_losses.scores_of(work / "source", None, [range(100, 133)]).losses[0]

    from megatron.bridge.training.model_load_save import temporary_distributed_context

    from pilothouse_pod.engines.bridge import export, importing

    def convert() -> None:
        source, out, base = str(work / "source"), work / job, work / "import"
        out.mkdir()
        if job == "import":
            vars(importing)["prove_source"] = lambda *_: None  # the same work as the check
            with temporary_distributed_context("gloo"):
                importing.import_weights(source, str(out), None, fsdp=False)
        else:
            checkpoint = work / "adapter" if job == "merge" else base / "iter_0000000"
            checkpoints = [str(checkpoint)] * AVERAGED.get(job, 1)
            export.export(checkpoints, out, model=source, base=str(base), name="", merge=True, code=None)

    return convert


def _timed(action: Callable[[], object]) -> tuple[float, float]:
    """By the clock, and in CPU time, which a busy machine changes less."""
    before = time.process_time()
    return seconds(action), time.process_time() - before


def _measure_job(job: str, work: Path, rounds: int, started_at: float) -> None:
    action = _action(job, work)
    start_s = time.time() - started_at
    if job == "merge":
        _write_adapter(work)

    def copy() -> None:
        shutil.copytree(work / "source", work / "copy")
        if job == "import":  # which waits for the disk, as any save of a checkpoint does
            for path in (work / "copy").iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())

    def clear() -> None:
        for name in ("copy", job):
            shutil.rmtree(work / name, ignore_errors=True)

    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    samples = []
    for _ in range(rounds):
        clear()
        copied = [each * AVERAGED.get(job, 1) for each in _timed(copy)]
        clear()
        samples.append((*_timed(action), *copied))
        if len(samples) == 1:
            peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    work_s, work_cpu_s, copy_s, copy_cpu_s = map(statistics.median, zip(*samples, strict=True))
    model_gb = sum(path.stat().st_size for path in (work / "source").iterdir()) / 1e9
    result = {"work_s": work_s, "copy_s": copy_s, "start_s": start_s, "peak_gb": peak_kib * 1024 / 1e9}
    (work / "result.json").write_text(json.dumps(result | {"model_gb": model_gb, "cpu_ratio": work_cpu_s / copy_cpu_s}))


if __name__ == "__main__":
    _measure_job(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
