"""Where the ranks fall: on nodes, in Kueue's slices and in NVLink racks."""

import math
from dataclasses import dataclass

from pilothouse.planning.options import options_of
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.sizes import derived_slice_size

_PREFIX = "kueue.x-k8s.io/podset-"


@dataclass(frozen=True, kw_only=True)
class ParallelGroup:
    """The ranks of one kind of parallelism: `size` of them, `stride` apart."""

    name: str
    size: int
    stride: int
    crosses_nodes: bool
    crosses_nvlink: bool  # leaves the rack, or the node where there are no racks


@dataclass(frozen=True, kw_only=True)
class Placement:
    gpus: int
    nodes: int
    gpus_per_node: int
    slice_size: int  # nodes that Kueue keeps in one rack; 0 if nothing does
    nvlink_gpus: int  # consecutive ranks that share NVLink
    racks: int  # the fewest that hold the run; 0 on a platform without racks
    idle_nodes: int  # what the run leaves of those racks
    groups: tuple[ParallelGroup, ...]

    def group(self, name: str) -> ParallelGroup | None:
        return next((group for group in self.groups if group.name == name), None)

    def leaves_nvlink(self, size: int, stride: int) -> bool:
        return crosses(size, stride, self.nvlink_gpus, self.gpus)


def crosses(size: int, stride: int, block: int, world: int) -> bool:
    """Whether any group has ranks in two of the consecutive blocks of `block` ranks."""
    return size > 1 and block < world and block % (size * stride) != 0


def place(run: Run) -> Placement:
    rack = run.platform.nodes_per_rack
    together = _nodes_kept_together(run) if rack > 1 else 0
    # Left to itself, the scheduler at best fills one rack after another.
    nodes_in_domain = together or min(rack, run.nodes)
    racks = 0
    if rack > 1:
        usable_per_rack = rack // nodes_in_domain * nodes_in_domain
        racks = math.ceil(run.nodes / usable_per_rack)
    nvlink_gpus = nodes_in_domain * run.gpus_per_node
    groups = tuple(
        ParallelGroup(
            name=name,
            size=size,
            stride=stride,
            crosses_nodes=crosses(size, stride, run.gpus_per_node, run.gpus),
            crosses_nvlink=crosses(size, stride, nvlink_gpus, run.gpus),
        )
        for name, size, stride in _groups(run)
        if size > 1
    )
    return Placement(
        gpus=run.gpus,
        nodes=run.nodes,
        gpus_per_node=run.gpus_per_node,
        slice_size=together,
        nvlink_gpus=nvlink_gpus,
        racks=racks,
        idle_nodes=racks * rack - run.nodes if racks else 0,
        groups=groups,
    )


def _nodes_kept_together(run: Run) -> int:
    rack = run.platform.nodes_per_rack
    needs_one_rack = run.topology.get(f"{_PREFIX}required-topology", "").endswith("subblock")
    if run.nodes == 1 or (run.nodes <= rack and needs_one_rack):
        return run.nodes
    in_rack = run.topology.get(f"{_PREFIX}slice-required-topology", "").endswith("subblock")
    return run.slice_size if in_rack and 0 < run.slice_size <= rack else 0


def _groups(run: Run) -> list[tuple[str, int, int]]:
    """Name, size and stride. Megatron numbers ranks by TP, CP, DP, PP, and for experts by ETP, EP, DP, PP."""
    layout = run.layout
    if not engine_of(run).built_in or not run.model or run.gpus % (layout.tp * layout.cp * layout.pp):
        return []
    inner = layout.tp * layout.cp
    swapped = options_of(run, run.model).pipeline_before_data
    pp = ("PP", layout.pp, inner if swapped else inner * run.dp)
    dp = ("DP", run.dp, inner * layout.pp if swapped else inner)
    return [("TP", layout.tp, 1), ("CP", layout.cp, layout.tp), ("EP", layout.ep, layout.etp), pp, dp]


def experts_need_nvlink(run: Run) -> bool:
    """On NVL72 racks HybridEP is told that its whole group shares NVLink. Elsewhere it uses RDMA between nodes."""
    return run.tuning.dispatcher == "hybridep" and run.platform.nodes_per_rack > 1 and run.layout.ep > 1


def experts_span_racks(run: Run) -> bool:
    """Whether an expert group that needs NVLink cannot have it, however the scheduler chooses."""
    if not experts_need_nvlink(run):
        return False
    layout, together = run.layout, _nodes_kept_together(run)
    if not together:
        return layout.ep * layout.etp > run.platform.nodes_per_rack * run.gpus_per_node
    return crosses(layout.ep, layout.etp, together * run.gpus_per_node, run.gpus)


def placement_warnings(run: Run, placement: Placement) -> list[str]:
    if run.platform.name == "local":
        return []
    warnings = []
    domain = "racks" if placement.racks else "nodes"
    tp = placement.group("TP")
    if tp and tp.crosses_nvlink:
        warnings.append(f"tp={tp.size} spans {domain}, so every layer waits for the network; expect a much slower run")
    if experts_need_nvlink(run) and not placement.slice_size and not experts_span_racks(run):
        warnings.append(
            f"HybridEP needs each expert group of ep={run.layout.ep} in one rack, and tasSettings.topologyRequest does "
            f"not ask for that; add {_PREFIX}slice-size: {derived_slice_size(run)}, or leave the request unset"
        )
    if placement.racks > 1 and 0 < placement.slice_size <= run.platform.nodes_per_rack // 4:
        warnings.append(
            f"the {run.nodes} nodes are placed in slices of only {placement.slice_size}, which may scatter over many "
            "racks; a node count that 16 or 18 divides keeps more traffic on NVLink"
        )
    return warnings
