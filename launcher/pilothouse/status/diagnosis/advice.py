"""Advice for a log from another kind of cluster, where Pilothouse's commands and GKE's parts do not exist."""

import re
from dataclasses import replace

from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.telemetry.signatures import QUARANTINE, REPORT_NODE

GKE, SLURM, OTHER = "gke", "slurm", "other"
_SIGNS = {
    GKE: (b"[pilothouse] ", b"[pod/", b"gIB", b"/gib/", b"gke-", b"FasTrak"),
    SLURM: (b"slurmstepd", b"srun: ", b"SLURM_", b"sbatch"),
    OTHER: (b"PBS: ", b"TERM_RUNLIMIT", b"TERM_MEMLIMIT", b"TERM_OWNER", b"mpirun ", b":1/IB ", b"(raylet"),
}
_TAKE_OUT = {SLURM: "`sbatch --exclude={node}`", OTHER: "leave {node} out of the job's hosts"}
_OF_GKE = re.compile(
    r"`pilothouse (?:doctor|status|checkpoints|command)|kubectl|GKE|gIB|gcsfuse|bucket|network\.|chart\b"
)
_PLUGIN = "Check NCCL_NET, NCCL_NET_PLUGIN and LD_LIBRARY_PATH, and that the plugin suits this NCCL."
_MOUNT = "Check the file system that the line names, on that node: its space, its quota and its mount."
_INSTEAD = {
    **dict.fromkeys(("bad_configuration", "bad_argument", "bad_override"), "Correct the setting that the line names."),
    **dict.fromkeys(("nccl_plugin_missing", "nccl_too_old", "network_unproven", "gib_not_used"), _PLUGIN),
    **dict.fromkeys(("nccl_setting_refused", "nccl_setting_differs"), "Leave that variable to the plugin's script."),
    "nccl_tuner_unset": "Source the plugin's script, which sets NCCL_TUNER_CONFIG_PATH.",
    "tcpxo_daemon_down": "Check that the plugin's daemon runs on the node.",
    **dict.fromkeys(("mount_lost", "storage_error"), _MOUNT),
    "socket_fallback": "Check NCCL_IB_HCA and NCCL_IB_DISABLE, and that the job can open /dev/infiniband.",
    "rank_killed": "Look for the OOM killer in the node's kernel log. Ask for more memory, or use fewer workers.",
    "imex_channel_missing": "Check that nvidia-imex runs on the node, and that the job can open its channel.",
    "too_many_open_files": "Raise `ulimit -n`.",
    "port_in_use": "Set another MASTER_PORT.",
    "checkpoint_unreadable": "Load the checkpoint before it.",
    "shutdown_cut_short": "Allow more time with TORCH_ELASTIC_SHUTDOWN_TIMEOUT.",
    "dns_not_resolved": "Check that MASTER_ADDR resolves on every node.",
    "terminated": "Ask the scheduler why: a time limit, a preemption or a cancellation.",
}


def cluster_shown(text: bytes) -> str:
    """Empty if nothing tells. Such a log is taken to be one of ours."""
    return next((cluster for cluster, signs in _SIGNS.items() if any(sign in text for sign in signs)), "")


def fitted(failure: Failure, cluster: str) -> Failure:
    advice = failure.advice
    if cluster in _TAKE_OUT:
        advice = advice.replace(
            REPORT_NODE, f"Report the node to the cluster's operators, and meanwhile: {QUARANTINE}."
        )
        sentences = re.split(r"(?<=\.) (?=[A-Z`])", _INSTEAD.get(failure.cause, advice))
        advice = " ".join(each for each in sentences if not _OF_GKE.search(each)).replace(
            QUARANTINE, _TAKE_OUT[cluster]
        )
    return replace(failure, advice=advice.replace("{node}", failure.node or "NODE"))
