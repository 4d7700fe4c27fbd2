"""How the JobSets of one release are marked, if it has several. Each then waits, with no quota, for its turn."""

from typing import Any

CHAIN = "pilothouse/chain"  # on each: the names of all, in order, with commas
GATE = "kueue.x-k8s.io/admission-gated-by"  # until its turn. Kueue obeys it; one in no queue is also suspended
GATE_NAME = "pilothouse.dev/chain"
PAUSED = "pilothouse/paused"  # one in no queue stays suspended when its turn comes
AFTER = "pilothouse/after"  # the JobSet of another phase, which must also have completed
HAND_OVER = "pilothouse/hand-over"  # HOST:PORT, where pod 0 of a queued phase says that it has done its training
HAND_OVER_PORT = 3  # above MASTER_PORT
PROGRAMME, PHASE = (
    "pilothouse/programme",
    "pilothouse/phase",
)  # labels. The ConfigMap PROGRAMME-programme lists `phases`
QUEUE = "kueue.x-k8s.io/queue-name"  # a label


def gates(jobset: dict[str, Any]) -> list[str]:
    """Ours, and any that the cluster's own webhooks have added."""
    text = jobset["metadata"].get("annotations", {}).get(GATE, "")
    return [gate.strip() for gate in text.split(",") if gate.strip()]


def is_gated(jobset: dict[str, Any]) -> bool:
    return GATE_NAME in gates(jobset)
