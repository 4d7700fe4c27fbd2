"""How long things take to start: Helm, the command line, and a pod."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Figure, interleaved_medians, program, seconds

from pilothouse.clients import helm
from pilothouse.local import container
from pilothouse.local.runner import local_request
from pilothouse.paths import CHART
from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import render

ONE_COMMAND = "import typer\napp = typer.Typer()\n@app.command()\ndef hello(name: str): ...\napp()\n"
NOISE = 1.1  # two timings of one command differ by less than this


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        return [_pod_start(Path(folder)), *_helm(Path(folder)), _help(Path(folder))]


def _helm(folder: Path) -> list[Figure]:
    subprocess.run([helm.executable(), "create", folder / "bare"], check=True, capture_output=True)
    template = [helm.executable(), "template", "run"]
    bare, small, large = interleaved_medians(
        program([*template, folder / "bare"]),
        program([*template, CHART]),
        program([*template, CHART, "--set=workload.gpus=16384"]),
        rounds=31,
    )
    return [
        Figure("`helm template` against a bare chart", small / bare, "x", 3, f"{small:.3f} s against {bare:.3f} s"),
        Figure("`helm template`, 16,384 GPUs against 256", large / small, "x", NOISE, f"{large:.3f} s"),
    ]


def _help(folder: Path) -> Figure:
    (folder / "one.py").write_text(ONE_COMMAND)
    one, ours = interleaved_medians(
        program([sys.executable, folder / "one.py", "--help"]),
        program([sys.executable, "-m", "pilothouse", "--help"]),
        rounds=21,
    )
    return Figure(
        "`pilothouse --help` against one Typer command", ours / one, "x", 1.5, f"{ours:.3f} s against {one:.3f} s"
    )


def _pod_start(folder: Path) -> Figure:
    """The headline's own container command, up to a torchrun that only prints the time."""
    (folder / "torchrun").write_text("#!/bin/sh\ndate +reached=%s.%N\n")
    (folder / "torchrun").chmod(0o755)
    rendered = render(local_request(request_for(None), folder / "out"))
    samples, bare = [], []
    for number in range(11):
        pod = container.build(rendered, rendered.pod, {}, folder / f"pod-{number}", folder / "out")
        # A ConfigMap is read-only, so every start compiles the runtime afresh.
        env = pod.env | {"MASTER_ADDR": "127.0.0.1", "PYTHONDONTWRITEBYTECODE": "1"}
        env["PATH"] = f"{folder}{os.pathsep}{env['PATH']}"
        started = time.time()
        output = subprocess.check_output(pod.command, env=env, text=True)
        samples.append(float(output.split("reached=")[1].split()[0]) - started)
        bare.append(seconds(program([sys.executable, "-c", ""])))
    ours = statistics.median(samples)
    return Figure(
        "Container start to torchrun", ours, "s", 1, f"{ours / statistics.median(bare):.0f} times a bare Python start"
    )
