"""How often to save, and what faults and saves cost a run."""

import math

# Published for Llama 3 (arXiv 2407.21783): 419 stops in 54 days on 2,048 nodes of H100s.
FAULTS_PER_NODE_DAY = 3.8e-3
RESTART_S = 600  # assumed, from a fault until training goes on
HISTORY_KEPT = 3


def seconds_between_faults(nodes: int, preemptions: float = 0.0) -> float:
    """`preemptions` are those of one node in a day."""
    return 86400 / ((FAULTS_PER_NODE_DAY + preemptions) * nodes)


def best_interval_s(stall_s: float, nodes: int, preemptions: float = 0.0) -> float:
    """Young's: saves then cost as much as the steps that faults undo."""
    return math.sqrt(2 * stall_s * seconds_between_faults(nodes, preemptions))


def expected_goodput(
    interval_s: float, stall_s: float, background_s: float, nodes: int, preemptions: float = 0.0
) -> float:
    waiting_s = max(0.0, background_s - interval_s)  # for the save before
    undone = (interval_s / 2 + background_s + RESTART_S) / seconds_between_faults(nodes, preemptions)
    return interval_s / (interval_s + stall_s + waiting_s) / (1 + undone)
