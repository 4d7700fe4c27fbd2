"""Write docs/plan-accuracy.md: the planner's estimates beside measured memory and published throughput.

With --check, exit 1 if the page is out of date.
"""

import argparse
import csv
import dataclasses
import functools
import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pilothouse.clients.request import Request
from pilothouse.planning.cost import published, throughput
from pilothouse.planning.cost.memory import Estimator, peak_memory
from pilothouse.planning.cost.published import Row
from pilothouse.planning.resizing import resized
from pilothouse.values.rendering import render
from pilothouse.values.tables import csv_table
from pilothouse_pod.formats.run import Run, Tuning

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/plan-accuracy.md"
MEASURED = ROOT / "tests/planning/measured_memory.csv"
MEMORY_AIM = 0.15
# Where Megatron-LM's defaults differ from the presets'.
MEGATRON_LM = (
    "mixed_precision.grad_reduce_in_fp32=true",
    "optimizer.use_precision_aware_optimizer=false",
    "model.cross_entropy_loss_fusion=false",
    "model.hidden_dropout=0.1",
)

TEXT = """\
# How accurate the plan is

`python tools/plan_accuracy.py` writes this page. Every measured and published figure is NVIDIA's; none was taken on
GKE. [Planning a run](plan.md) describes both models. No constant in either was fitted to these tables. They are
not blind tests, though: the tables were at hand while the models were written, and the throughput table showed that one
term was missing, the single send per node of DeepEP and HybridEP.

## Memory

The aim is {aim:.0%} of the measured peak allocation. {within} of the {measured} rows meet it. GB is 10^9 bytes.

{memory_table}

- The `gpt3_7b` rows are Megatron-LM's functional tests: BF16, FP32 gradients, dropout, no sequence parallelism. They
  report the last pipeline rank, so the estimate is for that rank.
- The `llama3_70b` rows are FP8 SFT runs from Megatron-Bridge's tuning notes. The notes name no rank, so the estimate is
  for the worst one. They say only "peak memory", taken here as allocated. A `?` marks a setting that they leave unsaid.
- There is no measurement for MoE, LoRA, FSDP, offload, full recomputation, MXFP8 or NVFP4. The only check on those is
  that no NVIDIA preset gets the verdict "does not fit", which bounds the estimate from one side.

Sources:

{sources}

## Throughput

Leave one layout out: every published run of a layout is hidden, and its newest run is estimated from the other layouts
of the same model, task, GPU and precision. A layout is the GPU count, the batch and the parallel sizes.
{layouts} of the {all_layouts} published layouts on our platforms have another near them; the rest cannot be tested.
"Uncorrected" is the error of taking the anchor's figure as it stands.

{summary_table}

The correction beats the uncorrected figure in {better} of the {layouts} rows. Read the order of close suggestions as a
hint, and confirm it with a short run.

NVIDIA rarely publishes two layouts for one release, so most anchors come from another container. The error then
includes the change in the software, which no layout model can see and which is largest for MoE models. Even the
{same_release} rows with an anchor from the same release compare different patch versions or batch sizes.

{speed_table}

The source of each run is in `launcher/pilothouse/data/published.csv`.
"""


@functools.cache
def preset_run(model: str, task: str, gpu: str, precision: str) -> Run:
    values = {"platform": gpu, "training.model": model, "training.task": task, "training.precision": precision}
    return render(Request(name="accuracy").with_values({**values, "artifacts.bucket": "accuracy"})).run


@dataclass(frozen=True)
class MemoryCase:
    cells: dict[str, str]
    estimated_bytes: int

    @property
    def error(self) -> float:
        return self.estimated_bytes / int(self.cells["peak_allocated_bytes"]) - 1


def memory_cases() -> list[MemoryCase]:
    with MEASURED.open(newline="") as file:
        return [MemoryCase(cells, _estimated_bytes(cells)) for cells in csv.DictReader(file)]


def _estimated_bytes(cells: dict[str, str]) -> int:
    sizes = {name: int(cells[name]) for name in ("gpus", "tp", "pp", "vp", "mbs", "gbs")}
    if cells["model"] == "llama3_70b":
        run = resized(preset_run("llama3_70b", "sft", cells["gpu"], "fp8_cs"), **sizes)
        run = dataclasses.replace(run, tuning=Tuning(recompute_modules=(cells["recompute"].rstrip("?"),)))
        assert run.model
        return peak_memory(run, run.model).peak_bytes
    # This GPT has the depth, width and heads of Llama 3 8B.
    run = resized(preset_run("llama3_8b", "pretrain", cells["gpu"], "bf16"), cp=1, **sizes)
    assert run.model
    model = dataclasses.replace(run.model, name="gpt3_7b", family="gpt3", ffn=16384, vocab=131073, gated_mlp=False)
    layout = dataclasses.replace(run.layout, sequence=False)
    run = dataclasses.replace(run, model=model, layout=layout, tuning=Tuning(), arguments=MEGATRON_LM)
    return Estimator(run, model).on_rank(layout.pp - 1).peak_bytes


@dataclass(frozen=True)
class SpeedCase:
    row: Row
    anchor: Row
    estimated: float

    @property
    def error(self) -> float:
        return self.estimated / self.row.tokens_per_s_per_gpu - 1

    @property
    def uncorrected(self) -> float:
        return self.anchor.tokens_per_s_per_gpu / self.row.tokens_per_s_per_gpu - 1

    @property
    def same_release(self) -> bool:
        return self.row.container[:5] == self.anchor.container[:5]


def _workload(row: Row) -> tuple[str, str, str, str]:
    return row.model, row.task, row.gpu, row.precision


def _layout(row: Row) -> str:
    sizes = {"TP": row.tp, "PP": row.pp, "CP": row.cp, "VP": row.vp, "EP": row.ep}
    words = [f"{name}{size}" for name, size in sizes.items() if size > 1] + ["FSDP"] * bool(row.fsdp)
    return f"{row.gpus} GPUs, {' '.join(words) or 'DP only'}, {row.gbs}/{row.mbs} x {row.seq}"


def published_layouts() -> list[Row]:
    """The newest run of each layout that has a preset on one of our platforms."""
    presets = {(row["model"], row["task"], row["gpu"], row["precision"]) for row in csv_table("presets-bridge.csv")}
    by_age = sorted((row for row in published.rows() if _workload(row) in presets), key=lambda row: row.container)
    newest = {(_workload(row), _layout(row)): row for row in by_age}
    return [newest[key] for key in sorted(newest)]


def speed_cases() -> list[SpeedCase]:
    cases = []
    for row in published_layouts():
        if all(_layout(other) == _layout(row) for other in published.rows_for(*_workload(row))):
            continue
        run = throughput.as_published(preset_run(*_workload(row)), row)
        run = dataclasses.replace(run, image=f"nemo:{row.container}")
        others = [other for other in throughput.near_rows(run)[0] if _layout(other) != _layout(row)]
        if anchor := throughput.anchor_for(run, others):
            cases.append(SpeedCase(row, anchor, throughput.estimate(run, anchor).tokens_per_s_per_gpu))
    return cases


def _table(header: str, rows: Iterable[Sequence[object]]) -> str:
    lines = [header.split("|"), ["---"] * (header.count("|") + 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _memory_row(case: MemoryCase) -> list[object]:
    cells = case.cells
    layout = "TP{tp} PP{pp} VP{vp}, MBS {mbs}".format(**cells)
    return [
        *(cells["model"], f"{cells['gpus']} {cells['gpu'].upper()}", layout, cells["recompute"] or "none"),
        *(f"{size / 1e9:.1f}" for size in (int(cells["peak_allocated_bytes"]), case.estimated_bytes)),
        f"{case.error:+.1%}" + ("" if abs(case.error) <= MEMORY_AIM else " (misses the aim)"),
    ]


def _summary_row(name: str, cases: list[SpeedCase]) -> list[object]:
    errors, uncorrected = [abs(case.error) for case in cases], [abs(case.uncorrected) for case in cases]
    figures = (statistics.median(errors), max(errors), statistics.median(uncorrected), max(uncorrected))
    return [name, len(cases), *(f"{figure:.1%}" for figure in figures)]


def _speed_row(case: SpeedCase) -> list[object]:
    row, anchor = case.row, case.anchor
    return [
        f"{row.model}, {row.gpu.upper()}, {row.precision}",
        *(f"{_layout(one)} ({one.container})" for one in (row, anchor)),
        *(f"{rate:,.0f}" for rate in (row.tokens_per_s_per_gpu, case.estimated)),
        *(f"{error:+.1%}" for error in (case.error, case.uncorrected)),
    ]


def page() -> str:
    memory, speed = memory_cases(), speed_cases()
    groups = {
        "All": speed,
        "Dense models": [case for case in speed if case.row.ep == 1],
        "MoE models": [case for case in speed if case.row.ep > 1],
        "Anchor from the same release": [case for case in speed if case.same_release],
    }
    return TEXT.format(
        aim=MEMORY_AIM,
        within=sum(abs(case.error) <= MEMORY_AIM for case in memory),
        measured=len(memory),
        memory_table=_table("Model|GPUs|Layout|Recompute|Measured GB|Estimated GB|Error", map(_memory_row, memory)),
        sources="\n".join(dict.fromkeys(f"- `{case.cells['source']}`" for case in memory)),
        layouts=len(speed),
        better=sum(abs(case.error) < abs(case.uncorrected) for case in speed),
        all_layouts=len(published_layouts()),
        same_release=sum(case.same_release for case in speed),
        summary_table=_table(
            "Layouts|Count|Median error|Worst|Median, uncorrected|Worst, uncorrected",
            (_summary_row(name, cases) for name, cases in groups.items() if cases),
        ),
        speed_table=_table(
            "Workload|Layout, GBS/MBS x sequence|Anchor|Published tokens/s/GPU|Estimated|Error|Uncorrected",
            map(_speed_row, speed),
        ),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        PAGE.write_text(page())
    elif PAGE.read_text() != page():
        print(f"{PAGE.relative_to(ROOT)} is out of date; run python tools/plan_accuracy.py", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
