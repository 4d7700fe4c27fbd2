"""What the probe has measured. Pod 0 stores it as files/probe.json: later releases must read what an earlier one wrote.

It holds no verdicts, so that several surveys can be merged and judged together.
"""

from dataclasses import dataclass, field

FORMAT = 1
SURVEY_FILE, SURVEY_PAGE = "probe.json", "probe.md"
# The tests, in their order. The first two take one node, and the others a pair.
NODE, BURN_IN, NVLINK, NETWORK = "node", "burn_in", "nvlink", "network"
PAIRED = (NVLINK, NETWORK)
CPU = "cpu"
# The causes with which the probe ends an attempt. The keeper knows them too.
PROBE_FAILED, NODE_SLOW = "probe_failed", "node_slow"
# The share of the typical figure below which a trial is slow. On GPUs it lies between a node that is 20% slow, which
# should be found, and a scatter of 4%, which should not. On CPUs the ranks take turns on the cores.
GPU_FLOOR, CPU_FLOOR = 0.87, 0.33


def title_of(test: str) -> str:
    return test.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    pod: str = ""
    rack: str = ""  # its NVLink domain; empty if that is unknown
    versions: dict[str, str] = field(default_factory=dict)
    fault: str = ""  # why it could not take part, or stopped


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str  # its model, or CPU
    figures: dict[str, float] = field(default_factory=dict)
    digest: str = ""  # of a product that is the same on every healthy GPU of that model
    repeats: bool = True  # it gave the same result each time


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One test, run once on one node or pair."""

    test: str
    nodes: tuple[str, ...]
    figures: dict[str, float] = field(default_factory=dict)  # more is better. With several GPUs, of the slowest
    gpus: tuple[Gpu, ...] = ()
    error: str = ""  # it crashed or hung, and has no figures


@dataclass(frozen=True, kw_only=True)
class Survey:
    format: int = FORMAT
    tests: tuple[str, ...]  # that a node must pass
    expected: int  # nodes. Those that never joined are not listed
    pass_mark: float = 0.0  # GB/s over the network; 0 if none is published
    nodes: tuple[Node, ...] = ()
    trials: tuple[Trial, ...] = ()

    @property
    def on_gpus(self) -> bool:
        return any(gpu.name != CPU for trial in self.trials for gpu in trial.gpus)


@dataclass(frozen=True, kw_only=True)
class Task:
    """What the leader asks of a node in one round. It is sent, and not stored."""

    test: str
    label: str  # differs between rounds
    nodes: tuple[str, ...] = ()  # empty if this node is idle in the round
    place: int = 0  # this node's index in `nodes`
    host: str = ""  # where the first of them listens for the ranks
    port: int = 0
    seconds: float = 0  # of a burn-in
    allowed_s: float
