"""What surrounds any engine's trainer: the platform's variables, the NUMA binding and the profiler."""

from pilothouse_pod.formats.run import Run

TUNER = "NCCL_TUNER_CONFIG_PATH"
# For a pod with neither the NICs nor an IMEX channel. NCCL would look for both, and the node may offer it a plugin.
_NO_NETWORK = {"NCCL_NET_PLUGIN": "none", "NCCL_MNNVL_ENABLE": "0"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}


def platform_env(run: Run) -> dict[str, str]:
    interface = run.network.socket_interface
    tuner = {TUNER: run.network.tuner_config} if run.network.tuner_config else {}
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, **tuner}


def network_env(run: Run, *, trains: bool = True) -> dict[str, str]:
    """Unlike the platform's variables, these lose to the plugin's script."""
    if run.embedded:
        return {}
    return run.network.plugin.settings if trains and run.network.mode != "none" else _NO_NETWORK


def numa_binding(run: Run, local_rank: int) -> list[str]:
    if not run.platform.ranks_per_numa_node:
        return []
    node = local_rank // run.platform.ranks_per_numa_node
    return ["numactl", f"--cpunodebind={node}", f"--membind={node}"]


def profiler(run: Run, rank: int, output: str) -> list[str]:
    if not (run.profile.nsys and rank in run.profile.ranks):
        return []
    return [
        "nsys",
        "profile",
        "--sample=none",
        "--trace=nvtx,cuda",
        "--capture-range=cudaProfilerApi",
        "--capture-range-end=stop",
        "--discard-environment=true",  # or the report would hold the tokens
        "--force-overwrite=true",
        f"--output={output}/nsys-rank-{rank}",
    ]
