"""The runs in tools/measured/ and NVIDIA's published ones, each resolved by the chart as a user's would be."""

import csv
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pilothouse.clients.request import Request
from pilothouse.planning.cost.throughput import flops_of
from pilothouse.planning.pipeline import write_layout
from pilothouse.planning.rules.size_rules import breaches
from pilothouse.values.rendering import resolve_many
from pilothouse.values.tables import csv_table, yaml_table
from pilothouse_pod.spec.run import Run

FOLDER = Path(__file__).with_name("measured")
# A3 Ultra has the links of the DGX H100s that were measured.
PLATFORMS = {"h100": "a3ultra", "b200": "a4", "gb200": "a4x", "gb300": "a4x-max"}
_NO_TP_OVERLAP = "comm_overlap.tp_comm_overlap=false"
# The overrides that each word in the `habits` column stands for.
HABITS = {
    "plain_adam": ["mixed_precision.grad_reduce_in_fp32=true", "optimizer.use_precision_aware_optimizer=false"],
    "no_overlap": [_NO_TP_OVERLAP, "ddp.overlap_grad_reduce=false", "ddp.overlap_param_gather=false"],
    "no_tp_overlap": [_NO_TP_OVERLAP],
    "unfused_loss": ["model.cross_entropy_loss_fusion=false"],
    "real_routing": ["model.moe_router_force_load_balancing=false"],
    "no_end_slots": [f"model.account_for_{end}_in_pipeline_split=false" for end in ("embedding", "loss")],
}
_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Measured:
    cells: dict[str, str]
    run: Run | None  # None: the plan has no such model or GPU

    @property
    def sweep(self) -> str:
        return self.cells["sweep"]

    @property
    def source(self) -> str:
        return self.sweep.partition("-")[0]

    @property
    def moe(self) -> bool:
        return bool(self.run and self.run.model and self.run.model.experts)

    @property
    def only_ranks(self) -> bool:
        """Its figure compares only with those of its sweep: it is a bare MFU, or another trainer's."""
        return bool(self.cells["mfu"]) or self.source == "nanotron"

    @property
    def rate(self) -> float:
        """Tokens/s/GPU; 0 for a run that ran out of memory."""
        assert self.run
        cells, peak = self.cells, self.run.platform.peak_tflops["bf16"]
        tflops = float(cells["tflops_per_gpu"] or 0) or float(cells["mfu"] or 0) * peak
        return float(cells["tokens_per_s_per_gpu"] or 0) or tflops * 1e12 / flops_of(self.run)


def timed() -> list[Measured]:
    """The runs that are fitted: all of Megatron's that the plan can express."""
    return [each for name in ("speed", "published") for each in measured(name) if each.run]


def grouped(runs: Iterable[Measured], key: Callable[[Measured], _Key]) -> dict[_Key, list[Measured]]:
    groups = defaultdict(list)
    for each in runs:
        groups[key(each)].append(each)
    return dict(groups)


@functools.cache
def measured(name: str) -> list[Measured]:
    """`name` is speed, unseen, memory or nanotron, or published for NVIDIA's own table."""
    rows = [defaultdict(str, row) for row in (_published() if name == "published" else _read(name))]
    known = [row for row in rows if row["model"] in yaml_table("models.yaml") and row["gpu"] in PLATFORMS]
    runs = dict(zip(map(id, known), resolve_many([*map(_values, known)]), strict=True))
    return [Measured(row, _adjusted(row, runs[id(row)]) if id(row) in runs else None) for row in rows]


def _read(name: str) -> list[dict[str, str]]:
    with (FOLDER / f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def _published() -> Iterable[dict[str, str]]:
    """Those that name their precision, with the tuning that their release's preset had."""
    workload = ("model", "gpu", "precision")
    older = {(row["container"], *(row[key] for key in workload)): row for row in _read("older_presets")}
    for row in csv_table("published.csv"):
        if row["precision"]:
            sweep = "-".join(("published", row["task"], *(row[key] for key in workload)))
            fsdp = str(min(int(row["fsdp"]), 1)) if row["fsdp"] else ""
            tuning = older.get((row["container"], *(row[key] for key in workload)), {})
            overrides = "model.mtp_num_layers=0" if row["note"] == "w/o MTP" else ""
            yield {**tuning, **row, "sweep": sweep, "kind": "releases", "fsdp": fsdp, "overrides": overrides}


def _values(row: dict[str, str]) -> str:
    """An empty cell leaves the preset's choice."""
    sizes = {name: int(row[name] or 1) for name in ("gbs", "mbs", "seq", "tp", "pp", "cp", "vp", "ep")}
    # Where a source gives no GPU count, only memory that does not depend on it is compared.
    gpus = int(row["gpus"] or 0) or sizes["pp"] * max(8, sizes["ep"] * int(row["etp"] or 1))
    words = [*filter(None, row["overrides"].split(";"))]
    words += [word for habit in filter(None, row["habits"].split(";")) for word in HABITS[habit]]
    graphs, recompute = row["graphs"], row["recompute"]
    if not graphs and recompute == "full":
        graphs = "none"
    training: dict[str, Any] = {
        **{name: row[name] for name in ("model", "task", "precision")},
        "globalBatchSize": sizes["gbs"] if row["gbs"] else 1024,
        "microBatchSize": sizes["mbs"],
        "sequenceLength": sizes["seq"],
        **{f"parallelism.{name}": sizes[name] for name in ("tp", "pp", "cp", "vp", "ep")},
        "parallelism.etp": int(row["etp"]) if row["etp"] else None,
        "parallelism.layout": row["layout"] or None,
        "fsdp": row["fsdp"] == "1" if row["fsdp"] else None,
        "offloadLayers": int(row["offload_layers"] or 0) if row["fsdp"] else None,
        "moe.dispatcher": row["dispatcher"] or None,
        "moe.overlap": row["a2a_overlap"] == "1" if row["a2a_overlap"] else None,
        "cudaGraphs": {"": None, "none": False, "full": "full_iteration"}.get(graphs, "transformer_engine"),
        "cudaGraphScope": None if graphs in ("", "none", "full") else graphs.split(";"),
    }
    if recompute == "full":
        training["recompute.layers"] = 1
        words.append("model.recompute_method=uniform")
    elif recompute.isdecimal():
        training["recompute.layers"] = int(recompute)
    elif recompute:
        training |= {"recompute.layers": 0, "recompute.modules": [] if recompute == "none" else recompute.split(";")}
    values = {f"training.{key}": value for key, value in training.items() if value is not None}
    values |= {"platform": PLATFORMS[row["gpu"]], "workload.gpus": gpus, "workload.arguments": words}
    values |= {"estimating": True, "checks.layout": False, "artifacts.bucket": "measured"}
    return Request(name="").with_values(values).documents[0]


def _adjusted(row: dict[str, str], run: Run) -> Run:
    """Adds what no value can say: an H100's memory, an older image's kernels, and a layer split that is not given."""
    assert run.model
    if row["gpu"] == "h100":
        memory_gb = yaml_table("platforms.yaml")["a3mega"]["memoryGb"]
        run = dataclasses.replace(run, platform=dataclasses.replace(run.platform, memory_gb=memory_gb))
    if container := row["container"]:
        tuning = dataclasses.replace(run.tuning, cutedsl=run.tuning.cutedsl and container >= "26.06")
        run = dataclasses.replace(run, image=f"nemo:{container}", tuning=tuning)
    if run.model and any(breach.rule == "layers" for breach in breaches(run)):
        mtp = 0 if "mtp_num_layers=0" in row["overrides"] else run.model.mtp_layers
        stages = write_layout(run.model.layers, mtp, run.layout.pp * run.layout.vp)
        run = dataclasses.replace(run, layout=dataclasses.replace(run.layout, stages=stages))
    return run
