"""Checks of a node before training starts on it.

A check stops the run only on positive evidence. One that cannot run, or whose answer is doubtful, passes.
"""

import re
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.node.check import CheckContext, CheckResult
from pilothouse_pod.records.artifact_format import FAULT, Failure
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry import signatures
from pilothouse_pod.telemetry.failures import failure_of

PLUGIN = "libnccl-net.so"
LOAD_TIMEOUT_S = 10
_LOADER_REFUSED = 3
# A child process, because the loader reads LD_LIBRARY_PATH once, and a plugin's constructor may crash. Binding is lazy,
# which ctypes.CDLL does not offer, so that symbols which NCCL or CUDA would bring are not missed.
_LOAD = f"""
import ctypes, os, sys
libc = ctypes.CDLL(None)
libc.dlopen.restype, libc.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
if not libc.dlopen(os.fsencode(sys.argv[1]), os.RTLD_LAZY):
    os.write(1, libc.dlerror())
    os._exit({_LOADER_REFUSED})
os._exit(0)
"""
# torch loads these from its own folders before NCCL opens the plugin.
_BROUGHT_BY_TORCH = re.compile(r"undefined symbol|^lib(?:cudart|nccl)\.so")


def hardware(attempt: CheckContext) -> CheckResult | None:
    run = attempt.pod.run
    if not run.check_hardware or engine_of(run).only_probes:  # there the agent does it, and reports it as a result
        return None
    return CheckResult(check_hardware(run, attempt.env))


def check_hardware(run: Run, env: Mapping[str, str], *, devices: Path = Path("/dev")) -> Failure | None:
    """The first reason why this node cannot train, given the launcher's environment."""
    if run.platform.name == "local":
        return None
    for check in (_check_gpus, _check_imex_channel, _check_plugin):
        try:
            failure = check(run, env, devices)
        except (OSError, ValueError, subprocess.SubprocessError):
            continue
        if failure:
            advice = f"{failure.advice} If this check is mistaken, --set checks.hardware=false."
            return replace(failure, advice=advice, at=time.time())
    return None


def has_driver(devices: Path = Path("/dev")) -> bool:
    return (devices / "nvidiactl").exists()


def _gpu_count(devices: Path) -> int:
    return sum(bool(re.fullmatch(r"nvidia\d+", path.name)) for path in devices.iterdir())


def _check_gpus(run: Run, env: Mapping[str, str], devices: Path) -> Failure | None:
    found = _gpu_count(devices)
    # With no trace of the driver, GPUs may be exposed in a way unknown here; CUDA will say so if they are not.
    if found >= run.gpus_per_node or not (found or has_driver(devices)):
        return None
    return Failure(
        cause="gpus_missing",
        kind=FAULT,
        summary=f"The pod has {found} of the {run.gpus_per_node} GPUs that it needs.",
        evidence=f"{devices} holds {found} GPU devices (nvidia0, nvidia1, ...)",
        advice=signatures.REPORT_NODE,
    )


def _check_imex_channel(run: Run, env: Mapping[str, str], devices: Path) -> Failure | None:
    needed = run.platform.nodes_per_rack > 1 and run.nodes > 1 and env.get("NCCL_MNNVL_ENABLE") != "0"
    folder = devices / "nvidia-caps-imex-channels"
    if not needed or not _gpu_count(devices) or (folder.exists() and any(folder.iterdir())):
        return None
    return failure_of(signatures.named("imex_channel_missing"), f"{folder} holds no channel")


def _check_plugin(run: Run, env: Mapping[str, str], devices: Path) -> Failure | None:
    # The plugin is not needed if the user, or the plugin's own script, has chosen another network or plugin.
    name = run.network.plugin.name
    if not run.network.plugin_image or env.get("NCCL_NET", name).lower() != name.lower() or env.get("NCCL_NET_PLUGIN"):
        return None
    child = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _LOAD, PLUGIN],
        env=dict(env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=LOAD_TIMEOUT_S,
        check=False,
    )
    error = child.stdout.decode(errors="replace").strip()
    if child.returncode != _LOADER_REFUSED or _BROUGHT_BY_TORCH.search(error):
        return None
    # The plugin's library may have another name. Its absence is a sure fault only if NCCL_NET demands the plugin.
    if error.startswith(f"{PLUGIN}: cannot open") and ("NCCL_NET" not in env or _has_other_plugin(env)):
        return None
    evidence = f"{error} (LD_LIBRARY_PATH={env.get('LD_LIBRARY_PATH', '')})"
    return replace(
        failure_of(signatures.named("nccl_plugin_missing"), evidence),
        summary=f"The NCCL plugin {PLUGIN} does not load.",
    )


def _has_other_plugin(env: Mapping[str, str]) -> bool:
    folders = [Path(folder) for folder in env.get("LD_LIBRARY_PATH", "").split(":") if folder]
    return any(path.name != PLUGIN for folder in folders for path in folder.glob("libnccl-net*.so"))
