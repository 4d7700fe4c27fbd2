"""NVIDIA's published throughput (data/published.csv), and the row that a run is measured against."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from pilothouse.values.tables import csv_table, yaml_table
from pilothouse_pod.spec.run import Run

_VERSION = re.compile(r"(\d\d)\.(\d\d)(?:\.(\d+))?(?!\d)")
_SIZES = ("gpus", "gbs", "mbs", "seq", "tp", "pp", "cp", "vp", "ep")
_SHAPE = ("layers", "hidden", "ffn", "heads", "vocab", "experts", "topk")


@dataclass(frozen=True, kw_only=True)
class PublishedRun:
    model: str
    task: str
    gpu: str
    precision: str  # empty where the source gives none; such a row matches no run
    container: str
    gpus: int
    gbs: int
    mbs: int
    seq: int
    tp: int
    pp: int
    cp: int
    vp: int
    ep: int
    fsdp: bool | None  # None: the source does not say
    tokens_per_s_per_gpu: float
    tflops_per_gpu: float
    source: str
    note: str


@dataclass(frozen=True)
class Difference:
    setting: str
    run: str
    published: str

    def __str__(self) -> str:
        return f"{self.setting} {self.run} (published: {self.published})"


@dataclass(frozen=True, kw_only=True)
class Published:
    row: PublishedRun
    same_container: bool  # False: the row is that of the nearest container
    differences: tuple[Difference, ...]  # including the container and the GPU
    same_model: bool = True  # False: overrides changed the model's shape, so a ratio of tokens means nothing

    def label(self) -> str:
        nearest = "" if self.same_container else ", the nearest published"
        return f"{self.row.gpus} {self.row.gpu.upper()} GPUs, container {self.row.container}{nearest}"


@functools.cache
def rows() -> tuple[PublishedRun, ...]:
    return tuple(
        PublishedRun(
            **{name: cells[name] for name in ("model", "task", "gpu", "precision", "container", "source", "note")},  # type: ignore[arg-type]
            **{name: int(cells[name] or 1) or 1 for name in _SIZES},  # type: ignore[arg-type]
            fsdp=int(cells["fsdp"]) > 0 if cells["fsdp"] else None,
            tokens_per_s_per_gpu=float(cells["tokens_per_s_per_gpu"]),
            tflops_per_gpu=float(cells["tflops_per_gpu"]),
        )
        for cells in csv_table("published.csv")
    )


def rows_for(model: str, task: str, gpu: str, precision: str) -> list[PublishedRun]:
    """The rows of every container. `gpu` is the platform's `gpu`, such as gb200."""
    wanted = (model, task, gpu, precision)
    return [row for row in rows() if precision and (row.model, row.task, row.gpu, row.precision) == wanted]


def nearest(candidates: list[PublishedRun], container: str) -> list[PublishedRun]:
    """The rows of the nearest container; of the newest, if `container` is no version. Revised rows come last."""
    best = min((_distance(row.container, container) for row in candidates), default=None)
    return [row for row in candidates if _distance(row.container, container) == best]


def nearest_release(releases: Iterable[str], container: str) -> str:
    """As `nearest`, for names such as 26.06."""
    return min(releases, key=lambda release: _distance(release, container))


def _distance(release: str, container: str) -> tuple[int, int, int]:
    """Sorts the nearest month first, then the newer month, then the nearest patch of the same month or the newest."""
    month, patch = _version(container) or (10**6, 10**6)
    its_month, its_patch = _version(release) or (0, 0)
    by_patch = abs(its_patch - patch) if its_month == month else -its_patch
    return abs(its_month - month), -its_month, by_patch


def container_of(image: str) -> str:
    """The NeMo release in an image's tag, such as 26.06.01; empty if the tag names none."""
    match = _VERSION.search(image.partition("@")[0].rpartition("/")[2].partition(":")[2])
    return match[0] if match else ""


def published_for(run: Run) -> Published | None:
    """The row for the run's model, task, system and precision, in the same container or else the nearest.

    Of several, it is the one with the fewest differences. None if there is none, or the run has no real GPUs.
    """
    if run.model is None or not run.platform.accelerator:
        return None
    container = container_of(run.image)
    candidates = nearest(rows_for(run.model.name, run.task, run.platform.gpu, run.precision), container)
    if not candidates:
        return None
    row = min(reversed(candidates), key=lambda row: len(_differences(run, row)))
    table = yaml_table("models.yaml").get(run.model.name, {})
    shape = [(name, getattr(run.model, name), table.get(name, 0)) for name in _SHAPE]
    reshaped = [Difference(f"model {name}", str(ours), str(theirs)) for name, ours, theirs in shape if ours != theirs]
    return Published(
        row=row,
        same_container=_version(container) == _version(row.container),
        differences=(*reshaped, *_differences(run, row)),
        same_model=not reshaped,
    )


def _differences(run: Run, row: PublishedRun) -> list[Difference]:
    layout, container = run.layout, container_of(run.image) or run.image
    pairs = [
        ("GPU", run.platform.gpu_name, row.gpu.upper()),
        ("container", row.container if _version(container) == _version(row.container) else container, row.container),
        ("engine", run.engine, "bridge"),
        ("GPUs", run.gpus, row.gpus),
        ("global batch size", run.global_batch_size, row.gbs),
        ("micro batch size", run.micro_batch_size, row.mbs),
        ("sequence length", run.sequence_length, row.seq),
        *((name.upper(), getattr(layout, name), getattr(row, name)) for name in ("tp", "pp", "cp", "vp", "ep")),
        ("FSDP", _on(run.tuning.fsdp), _on(run.tuning.fsdp if row.fsdp is None else row.fsdp)),
    ]
    return [Difference(name, str(ours), str(theirs)) for name, ours, theirs in pairs if ours != theirs]


def _on(value: bool) -> str:
    return "on" if value else "off"


def _version(container: str) -> tuple[int, int] | None:
    """The month, counted through the years, and the patch."""
    match = _VERSION.fullmatch(container)
    return (int(match[1]) * 12 + int(match[2]), int(match[3] or 0)) if match else None
