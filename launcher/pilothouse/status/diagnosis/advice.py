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
_ONLY_ON_GKE = re.compile(
    r"`pilothouse (?:doctor|status|checkpoints|command)|kubectl|GKE|gIB|gcsfuse|bucket|network\.|chart\b"
)
_REPORT_NODE_ELSEWHERE = f"Report the node to the cluster's operators, and meanwhile: {QUARANTINE}."
_PLUGIN = "Check NCCL_NET, NCCL_NET_PLUGIN and LD_LIBRARY_PATH, and that the plugin suits this NCCL."
_MOUNT = "Check the file system that the line names, on that node: its space, its quota and its mount."
_ADVICE_ELSEWHERE = {
    **dict.fromkeys(("bad_configuration", "bad_argument", "bad_override"), "Correct the setting that the line names."),
    **dict.fromkeys(("nccl_plugin_missing", "nccl_too_old", "network_unproven", "gib_not_used"), _PLUGIN),
    **dict.fromkeys(("nccl_setting_refused", "nccl_setting_differs"), "Let the plugin's script set that variable."),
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
    """The kind of cluster that the text shows. Empty if it shows none, and then the usual advice is given."""
    return next((cluster for cluster, signs in _SIGNS.items() if any(sign in text for sign in signs)), "")


def for_cluster(failure: Failure, cluster: str) -> Failure:
    """The failure with advice that applies on that kind of cluster, and with its node's name filled in."""
    advice = failure.advice
    if cluster in _TAKE_OUT:
        advice = _ADVICE_ELSEWHERE.get(failure.cause, advice)
        advice = advice.replace(REPORT_NODE, _REPORT_NODE_ELSEWHERE)
        sentences = re.split(r"(?<=\.) (?=[A-Z`])", advice)
        advice = " ".join(sentence for sentence in sentences if not _ONLY_ON_GKE.search(sentence))
        advice = advice.replace(QUARANTINE, _TAKE_OUT[cluster])
    return replace(failure, advice=advice.replace("{node}", failure.node or "NODE"))
