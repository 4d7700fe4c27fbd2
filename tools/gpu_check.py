"""Run Pilothouse's CUDA code on one GPU: the probe, the smoke engine, and rehearsals on the real Megatron-Bridge.

It needs only Python, torch, and the files of `make gpu-check-files`. It installs nothing, and uses no network.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FILES, ARCHIVE, MANIFEST = ROOT / ".gpu-check", "files.tar.xz", "manifest.json"
SOURCES = ("launcher", "charts/keeper", "charts/llama-pretrain/charts/runtime")
TOTAL_S = 450  # which leaves time to stop the last step within 8 minutes
_STOP_S = 15
_DESCRIBE = (
    "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '', torch.__version__, sep='|')"
)


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Step:
    name: str
    arguments: str  # of `pilothouse`
    limit_s: int
    judge: Callable[[dict[str, Any], Path], tuple[bool, str]]  # from its JSON and folder: was it on CUDA, and a summary
    needs: str = ""  # a package that is too large to be among the files


def _judge_probe(report: dict[str, Any], folder: Path) -> tuple[bool, str]:
    surveys = [json.loads(path.read_bytes()) for path in folder.glob("pods/*/*/files/probe.json")]
    gpus = [gpu for survey in surveys for trial in survey["trials"] for gpu in trial["gpus"]]
    if not gpus:
        raise Failed("the probe measured nothing")
    name, figures = gpus[0]["name"], gpus[0]["figures"]
    return (
        name.lower() != "cpu",
        f"{name}: {figures['matmul']:.3g} TFLOP/s, and {figures['memory']:,.0f} GB/s of memory",
    )


def _judge_smoke(report: dict[str, Any], folder: Path) -> tuple[bool, str]:
    first, last = report["loss"]["1"], report["final_loss"]
    if first is None or last is None or not last < first / 2:
        raise Failed(f"the loss went from {first} to {last}")
    # It logs its memory only on CUDA.
    return bool(report["peak_memory_bytes"]), f"the loss fell from {first:.2f} to {last:.2f}"


def _judge_rehearsal(found: dict[str, Any], folder: Path) -> tuple[bool, str]:
    return found["device"] == "cuda", ", ".join(check["name"] for check in found["checks"])


# The recipes' data and tokenizers are out of reach, so the rehearsals make some up. Tokenised data needs no pyarrow.
_TOKENISED = "--set training.data.raw=null,training.data.paths={/shared/text}"
STEPS = (
    Step("probe", "run probe --platform local --gpus 1", 60, _judge_probe),
    Step("smoke engine", "run smoke --platform local --gpus 1 --set training.checkpoint.interval=10", 90, _judge_smoke),
    Step("rehearsal, MoE", f"rehearse own-continue --model qwen3_30b_a3b {_TOKENISED}", 300, _judge_rehearsal),
    Step("rehearsal, LoRA", "rehearse own-finetune", 240, _judge_rehearsal, needs="pyarrow"),
)


def describe_gpu() -> tuple[str, str]:
    """The GPU's name, which is empty if torch can use none, and torch's version."""
    asked = subprocess.run([sys.executable, "-c", _DESCRIBE], capture_output=True, text=True)
    if asked.returncode:
        why = asked.stderr.strip().rpartition("\n")[2]
        raise Failed(f"no GPU, as torch does not work in {sys.executable} ({why}); name another with PYTHON=")
    name, _, version = asked.stdout.strip().rpartition("\n")[2].partition("|")
    return name, version


def check_files(files: Path) -> None:
    python, arch = f"{sys.version_info[0]}.{sys.version_info[1]}", platform.machine()
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        raise Failed(f"this is Python {python}, and Pilothouse needs 3.11 or newer; name another with PYTHON=")
    way_out = (
        f"on a machine with a network, run `make gpu-check-files GPU_PYTHON={python} GPU_ARCH={arch}`, "
        f"and copy {files.name}/ here"
    )
    if not ((files / MANIFEST).is_file() and (files / ARCHIVE).is_file()):
        raise Failed(f"{files} lacks its files; {way_out}")
    made_for = json.loads((files / MANIFEST).read_bytes())
    if python not in made_for["pythons"] or arch != made_for["arch"]:
        theirs = f"Python {', '.join(made_for['pythons'])} on {made_for['arch']}"
        raise Failed(f"the files are for {theirs}, and this is Python {python} on {arch}; {way_out}")


def unpack(files: Path, folder: Path) -> dict[str, str]:
    """Returns the environment in which `python -m pilothouse` works."""
    with tarfile.open(files / ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    if importlib.util.find_spec("numpy"):  # the machine's other packages were built for its own
        for path in (folder / "packages").glob("numpy*"):
            shutil.rmtree(path)
    (folder / "torchrun").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m torch.distributed.run "$@"\n')
    (folder / "torchrun").chmod(0o755)
    python_path = [str(folder / "packages"), *(str(ROOT / each) for each in SOURCES), os.environ.get("PYTHONPATH")]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PILOTHOUSE_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile Megatron again
    return env | {
        "PATH": os.pathsep.join([str(folder), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "PILOTHOUSE_HELM": str(folder / "helm"),
        "PILOTHOUSE_SITE": os.devnull,
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "hub"),
    }


def perform(step: Step, folder: Path, env: dict[str, str], limit_s: float, *, on_cpus: bool) -> str:
    """Returns a summary, or raises Failed."""
    command = [sys.executable, "-m", "pilothouse", *step.arguments.split(), "--json", "--out", str(folder)]
    with open(f"{folder}.log", "wb") as log:
        child = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)
        try:
            printed = child.communicate(timeout=limit_s)[0]
        except subprocess.TimeoutExpired:
            _stop(child)
            raise Failed(f"it did not end in {limit_s:.0f} s") from None
    try:
        result = json.loads(printed)
    except ValueError:
        raise Failed(f"it exited with {child.returncode}, and gave no result") from None
    if child.returncode:
        failed = [f"{check['name']}: {check['detail']}" for check in result.get("checks", ()) if not check["passed"]]
        raise Failed("; ".join(failed) or (result.get("failure") or {}).get("summary") or "the run failed")
    on_cuda, summary = step.judge(result, folder)
    if not (on_cuda or on_cpus):
        raise Failed(f"it ran on the CPUs ({summary})")
    return summary


def _stop(child: subprocess.Popen[bytes]) -> None:
    """The first signal lets its pods save, and the second kills them."""
    for stop, wait_s in ((child.terminate, 2), (child.terminate, _STOP_S), (child.kill, 1)):
        stop()
        try:
            child.communicate(timeout=wait_s)
            return
        except subprocess.TimeoutExpired:
            continue


def _last_lines(folder: Path) -> list[str]:
    """Of the command, and of its newest pod. The machine may be gone before anyone can open the folder."""
    logs = [Path(f"{folder}.log"), *sorted(folder.glob("pods/*/*/log-*.txt"), key=os.path.getmtime)[-1:]]
    texts = (path.read_text(errors="replace").splitlines() for path in logs if path.exists())
    return [line[:200] for lines in texts for line in lines[-25:]]


def run_steps(steps: tuple[Step, ...], out: Path, env: dict[str, str], deadline: float, *, on_cpus: bool) -> bool:
    """Goes on after a step that fails. CPUs get as long as they need."""
    lines = []
    for number, step in enumerate(steps, 1):
        began, folder = time.monotonic(), out / f"step-{number}"
        limit_s = 3600 if on_cpus else min(step.limit_s, deadline - began)
        if step.needs and not importlib.util.find_spec(step.needs):
            verdict, text = "skipped", f"this Python has no {step.needs}"
        elif limit_s < 1:
            verdict, text = "FAILED", "the steps before it left no time"
        else:
            try:
                verdict, text = "passed", perform(step, folder, env, limit_s, on_cpus=on_cpus)
            except Failed as failure:
                verdict, text = "FAILED", str(failure)
        lines.append(f"{verdict:<8}{step.name:<17}{time.monotonic() - began:4.0f} s  {text}")
        print(lines[-1], *(_last_lines(folder) if verdict == "FAILED" else ()), sep="\n    ", flush=True)
    passed = not any(line.startswith("FAILED") for line in lines)
    if not passed:
        print("\nIn short:", *lines, sep="\n")
    return passed


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs", help="where to make a folder for the runs")
    parser.add_argument("--files", type=Path, default=FILES, help="what `make gpu-check-files` gathered")
    parser.add_argument("--on-cpus", action="store_true", help="test the steps themselves, without a GPU")
    given, began = parser.parse_args(argv), time.monotonic()
    try:
        gpu, torch = describe_gpu()
        if not (gpu or given.on_cpus):
            raise Failed(f"no GPU: torch {torch}, in {sys.executable}, finds none that CUDA can use")
        check_files(given.files)
    except Failed as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 1
    where = "CPUs" if given.on_cpus else gpu
    print(f"Checking on {where}, with torch {torch} and Python {platform.python_version()}.", flush=True)
    given.out.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix=time.strftime("gpu-check-%Y%m%d-%H%M%S-"), dir=given.out)).resolve()
    with tempfile.TemporaryDirectory(prefix="pilothouse-gpu-check-") as folder:
        env = unpack(given.files, Path(folder)) | ({"CUDA_VISIBLE_DEVICES": ""} if given.on_cpus else {})
        passed = run_steps(STEPS, out, env, began + TOTAL_S, on_cpus=given.on_cpus)
    print(f"The check {'passed' if passed else 'failed'} on {where} in {time.monotonic() - began:.0f} s; see {out}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
