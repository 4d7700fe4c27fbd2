"""The launcher's environment.

Later sources override earlier ones: the image, the engine's tuning, the network plugin's settings and script, our
platform settings (with the tuning that the platform keeps), and the user's network.ncclSettings and workload.envs.
"""

import glob
import os
import subprocess
import time
from collections.abc import Callable, Mapping

from pilothouse_pod.engines.command import TUNER, network_env, platform_env
from pilothouse_pod.node import stacks
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run

DRIVER_LIBRARIES = "/usr/local/nvidia/lib64"  # where GKE mounts the driver; the image does not search it
IMAGE_NCCL = "/usr/lib/*-linux-gnu/libnccl.so.2"
_PLUGIN_CHOICES = ("NCCL_NET", "NCCL_NET_PLUGIN", "NCCL_TUNER_PLUGIN")  # NeMo 26.08 sets the second, for Spectrum-X


def launcher_env(
    pod: Pod, container: Mapping[str, str], tuning: Mapping[str, str | None], say: Callable[[str], None]
) -> dict[str, str]:
    run, network = pod.run, pod.run.network
    user = {name: container[name] for name in run.user_env if name in container}
    networked = pod.stage.trains and network.mode != "none"
    layers: dict[str, str | None] = {**_defaults(pod), **container}
    if networked and network.plugin_image:
        for name in _PLUGIN_CHOICES:
            value = None if name in user else layers.pop(name, None)
            if value:
                say(f"the image's {name}={value} is dropped, as it would displace {network.plugin.name}")
    layers |= {**tuning, **network_env(run, trains=pod.stage.trains), **user}
    env = {name: value for name, value in layers.items() if value is not None}
    if pod.stage.trains:
        kept = {name: tuning.get(name) or "" for name in run.platform.tuning_over_script if tuning.get(name)}
        env = _with_network_settings(env, kept | user, run, say)
        if (networked and not run.embedded) or TUNER in env:
            say(f"{TUNER}={env.get(TUNER, '(unset)')}")

    # Search paths are extended, not replaced: without these entries nothing would start.
    hooks = [str(pod.runtime / "startup")] if run.resilience.watchdog or engine_of(run).built_in else []
    _extend(env, "PYTHONPATH", first=hooks, last=[str(pod.runtime.parent)])
    if not run.embedded:
        nccl = _image_nccl(pod, say) if network.image_nccl or not networked else []
        plugin = [network.plugin.libraries] if networked and network.plugin_image else []
        _extend(env, "LD_LIBRARY_PATH", first=[*nccl, *plugin], last=[DRIVER_LIBRARIES])
        _extend(env, "LIBRARY_PATH", first=[], last=[DRIVER_LIBRARIES])  # Triton links against libcuda
    return env


def _with_network_settings(
    before: dict[str, str], kept: dict[str, str], run: Run, say: Callable[[str], None]
) -> dict[str, str]:
    """Applies the plugin's script, then the platform's settings, then `kept`. Logs each conflict with the script."""
    env = _after_plugin_script(before, run, say)
    for name, value in sorted(before.items()):
        if env.get(name) == value:
            continue
        if name in kept:
            say(f"{name}={value} replaces the network plugin's {env.get(name)}")
        elif not env.get(name, "").endswith(f":{value}"):  # a search path that was only extended is no conflict
            say(f"the network plugin's {name}={env.get(name, '(unset)')} replaces {value}")
    settings = platform_env(run)
    if TUNER in settings and not os.path.exists(settings[TUNER]):
        missing = settings.pop(TUNER)
        say(f"warning: there is no {missing}, so the network plugin's own tuner config is used")
    return env | settings | kept


def _image_nccl(pod: Pod, say: Callable[[str], None]) -> list[str]:
    """A folder with the image's NCCL alone. Google's DaemonSet may have put an older one beside the driver."""
    found = sorted(glob.glob(IMAGE_NCCL))
    if not found:
        if pod.stage.trains and pod.run.network.image_nccl:
            say(f"warning: the image has no {IMAGE_NCCL}, so the network plugin's NCCL may be used")
        return []
    link = pod.scratch / "nccl" / os.path.basename(found[0])
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(found[0])
    say(f"NCCL is the image's {os.path.realpath(link)}")
    return [str(link.parent)]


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
    elif engine_of(run).built_in:
        env |= stacks.dump_env(pod.scratch)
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
