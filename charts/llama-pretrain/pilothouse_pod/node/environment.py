"""The launcher's environment.

Weakest first: the image's, the engine's tuning, the network plugin's script, our platform settings, and the user's
(network.ncclSettings, then workload.envs, which the chart has already merged).
"""

import os
import subprocess
import time
from collections.abc import Callable, Mapping

from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.engines.wrappers import TUNER, platform_env
from pilothouse_pod.formats.run import Run
from pilothouse_pod.node import stacks
from pilothouse_pod.node.pod import Pod

DRIVER_LIBRARIES = "/usr/local/nvidia/lib64"  # where GKE mounts the driver; the image does not search it
PLUGIN_LIBRARIES = "/usr/local/gib/lib64"


def launcher_env(
    pod: Pod, container: Mapping[str, str], tuning: Mapping[str, str | None], say: Callable[[str], None]
) -> dict[str, str]:
    run = pod.run
    user = {name: container[name] for name in run.user_env if name in container}
    layers: dict[str, str | None] = {**_defaults(pod), **container, **tuning, **user}
    env = {name: value for name, value in layers.items() if value is not None}
    if pod.stage.trains:
        before = env
        env = _after_plugin_script(env, run, say)
        for name, value in user.items():
            if env.get(name) != before[name]:
                say(f"{name}={value} replaces the network plugin's {env.get(name)}")
        settings = platform_env(run)
        if TUNER in settings and not os.path.exists(settings[TUNER]):
            say(f"warning: there is no {settings.pop(TUNER)}, so the network plugin's choice of tuner config stands")
        env |= settings | user
        if not run.embedded or TUNER in env:
            say(f"{TUNER}={env.get(TUNER, '(unset)')}")

    # Search paths are extended, not replaced: without these entries nothing would start.
    hooks = [str(pod.runtime / "startup")] if run.resilience.watchdog or engine_of(run).built_in else []
    _extend(env, "PYTHONPATH", first=hooks, last=[str(pod.runtime.parent)])
    if not run.embedded:
        plugin = [PLUGIN_LIBRARIES] if run.network.plugin_image else []
        _extend(env, "LD_LIBRARY_PATH", first=plugin, last=[DRIVER_LIBRARIES])
        _extend(env, "LIBRARY_PATH", first=[], last=[DRIVER_LIBRARIES])  # Triton links against libcuda
    return env


def _defaults(pod: Pod) -> dict[str, str]:
    run = pod.run
    env = {
        "JOB_TIMESTAMP": time.strftime("%Y-%m-%d-%H-%M-%S", time.gmtime()),
        "PILOTHOUSE_CHECKPOINT_DIR": run.checkpoint.folder,
        "PILOTHOUSE_OUTPUT_DIR": str(pod.output),
        "PYTHONUNBUFFERED": "1",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(run.resilience.shutdown_s),
    }
    if not run.embedded:
        env["TRITON_LIBCUDA_PATH"] = DRIVER_LIBRARIES
    else:
        env["PET_LOG_DIR"] = str(pod.scratch / "torchrun")  # or each attempt leaves a folder in this machine's TMPDIR
    if engine_of(run).built_in:
        # torchrun's default for --rdzv-conf. The slowest node may still be pulling the image.
        env["PET_RDZV_CONF"] = f"timeout={run.resilience.startup_timeout_s}"
    if run.resilience.watchdog:
        env |= stacks.recorder_env(pod.scratch, pod.output)
    return env


def _after_plugin_script(env: dict[str, str], run: Run, say: Callable[[str], None]) -> dict[str, str]:
    script = env.get("NCCL_INIT_SCRIPT")
    if not script or not os.path.exists(script):
        if script and (run.network.plugin_image or "NCCL_INIT_SCRIPT" in run.user_env):
            say(f"warning: the network plugin has no {script}; NCCL may fall back to sockets")
        return env
    program = ["bash", "-c", 'source "$1" >&2; exec env -0', "bash", script]
    try:
        # The image's BASH_ENV runs again for the launcher, and anything it printed here would be read as a variable.
        result = subprocess.run(program, env=env | {"BASH_ENV": ""}, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        say(f"warning: {script} did not finish: {error}")
        return env
    for line in result.stderr.decode(errors="replace").splitlines():
        say(f"{os.path.basename(script)}: {line}")
    after = dict(os.fsdecode(entry).split("=", 1) for entry in result.stdout.split(b"\0") if b"=" in entry)
    if result.returncode or not after:
        say(f"warning: {script} exited early, so its settings are missing")
        return env
    shell = ("BASH_ENV", "SHLVL", "_", "PWD", "OLDPWD")
    return {k: v for k, v in after.items() if k not in shell} | {k: env[k] for k in shell if k in env}


def _extend(env: dict[str, str], name: str, first: list[str], last: list[str]) -> None:
    env[name] = ":".join(dict.fromkeys(filter(None, [*first, *env.get(name, "").split(":"), *last])))
