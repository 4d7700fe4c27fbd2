"""Write docs/reference/plan-accuracy.md: the planner's errors on measured runs. --check exits 1 if it is stale."""

import argparse
import collections
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import scoring
from measured_runs import grouped, measured, timed
from scoring import HELD_OUT, error_at, ranking_of, speed_ratios, sweeps

from pilothouse.planning.cost.constants import fitted
from pilothouse.planning.cost.throughput import SMALL_MOE

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/reference/plan-accuracy.md"

TEXT = """\
# How accurate the plan is

`make generate` writes this page. The runs are others' measurements, on their own clusters; none was taken on GKE.
[The planner's model](plan-model.md) says what is estimated, and how.

## Speed, on sources that it had not seen

| Step time | Dense | MoE |
| --- | --- | --- |
| Median error on 53 published runs that had no part in the planner | {unseen_dense:.1%} | {unseen_moe:.1%} |
{held_out}

Expect the first row. Among those 53, small MoE models were missed by over 40% across token dispatchers. Only these
figures were kept of them, so this page cannot work that row out again. Once a run or a trial has timed some steps,
[the forecast goes by those](../train/forecast.md).

## The range

`plan` gives speed, days and dollars with a range that is made to hold nine such runs in ten.

{ranges}

**Method.** Each run is estimated by constants that were fitted without its source. The logarithms of those errors are
stretched until their median is that of the 53 runs; for MoE, the mean of the two classes' medians, since the mix of the
53 is not known. The range is the size that nine stretched errors in ten stay within, to either side. A MoE model is
small below {small:g}B active parameters. A run whose speed is quoted from NVIDIA gets the dense range, as only its
cluster is unknown.

**Checks.** The third column judges each source by a range that was drawn without it. Those errors are smaller than the
53 runs', so it flatters the range. The last column is of `tools/measured/unseen.csv`, whose runs had no part in the
constants or the widths: NVIDIA's MLPerf 5.1 runs of Llama 3.1 on 8 to 5,120 GPUs, and Qwen3 30B with two dispatchers.
They are too few to prove nine in ten, and some may be among the 53.

## Speed, on the runs that it was fitted to

With only the model held out, the fit has still seen the source's cluster and habits, so that column says little about
your own.

{targets}

The plan estimates {estimated} of the {transformers} measured transformer runs ({coverage:.1%}; the target is 95%).
The rest are on a GPU that GKE does not have. {hybrids} more are Mamba hybrids, which it does not model.

**Method.** {constants} constants are fitted to {fitted} runs in {fitted_sweeps} sweeps: those of
`tools/measured/speed.csv`, and NVIDIA's published ones with the tuning that their release's preset had. The fit is
robust least squares on the logarithm of the speed, with a prior for each constant. It is repeated without each model
and without each source, and a run is scored by the fit that did not see it. Each sweep weighs once, in the fit and
here. No run is dropped, not even those that NVIDIA flags as regressions, and no published figure is quoted. Runs that
give only an MFU, and Nanotron's, count only for their order within a sweep.

The constants are held out, but the form of the model was chosen with all these runs in view, which is one
reason why new sources are missed by more.

{sources}

A source that is held out takes with it what only it knows. `simumax` has the only dense BF16 runs on B200, on a
machine whose matrix products reach under half of the peak. `published` has the only dense runs on GB200 and GB300,
whose constants then stay at their priors. Your cluster may differ as much:
[`pilothouse tune`](../train/tune.md) measures it.

## Order within a sweep

With the model held out. Sweeps of two runs are left out of this table, and count above.

{rankings}

Nanotron is another trainer, and was not fitted. Its pipelines slow down up to tenfold with TP above 2, which
Megatron's do not.

## Memory

{memory}

These errors are not held out: the model has no fitted constant, but its terms were chosen beside these runs.
`mcore-release-tests` give no GPU count, so only what a step adds to their steady allocation is estimated. The 70B
fine-tunes name neither the rank nor what their "peak" is, and the Qwen3 figure may be 7% less, if its GiB are GB. No
peak has been published for FSDP, offload, LoRA, MXFP8 or NVFP4 on these models. The only check on those is that no
NVIDIA preset gets the verdict "does not fit".

Of Nanotron's {ooms} runs that ran out of memory, {caught} get a verdict other than "fits". Of its {ran} that ran,
{refused} get "does not fit".
"""


def _table(header: str, rows: Iterable[Sequence[object]]) -> str:
    lines = [header.split("|"), ["---"] * (header.count("|") + 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _against(value: float, least: float, most: float, form: str = ".1%") -> str:
    return f"{value:{form}}" + ("" if least <= value <= most else " (missed)")


def _targets() -> str:
    def step(moe: bool, share: float) -> Callable[[str], float]:
        return lambda kind: error_at([each for each in speed_ratios(kind) if each.measured.moe == moe], share)

    rankings = {kind: [ranking_of(sweep, kind) for sweep in sweeps(measured("speed"))] for kind in HELD_OUT}
    measures: list[tuple[str, Callable[[str], float], float, float]] = [
        ("Dense step time, median error", step(False, 0.5), 0, 0.05),
        ("Dense step time, 90th percentile", step(False, 0.9), 0, 0.12),
        ("MoE step time, median error", step(True, 0.5), 0, 0.08),
        ("MoE step time, 90th percentile", step(True, 0.9), 0, 0.2),
        ("MoE after one trial, median error", lambda kind: error_at(scoring.ratios_after_a_trial(kind), 0.5), 0, 0.05),
        (
            "Megatron sweeps, the most that a top pick loses",
            lambda kind: max(r.regret for r in rankings[kind]),
            0,
            0.05,
        ),
    ]
    rows = [
        [
            name,
            f"{least:.0%} to {most:.0%}" if least else f"{most:.0%}",
            *(_against(of(kind), least, most) for kind in HELD_OUT),
        ]
        for name, of, least, most in measures
    ]
    means = (_against(scoring.mean_correlation(rankings[kind]), 0.8, 1, ".2f") for kind in HELD_OUT)
    rows.insert(5, ["Megatron sweeps, mean rank correlation", "0.8", *means])
    return _table("Measure|Target|Model held out|Source held out", rows)


def _held_out() -> str:
    by_kind = [[each for each in speed_ratios("source") if each.measured.moe == moe] for moe in (False, True)]
    rows = {"Median error on our own runs, each with its source held out": 0.5, "The 90th percentile of those": 0.9}
    return "\n".join(
        f"| {name} | {' | '.join(f'{error_at(ratios, share):.1%}' for ratios in by_kind)} |"
        for name, share in rows.items()
    )


def _ranges() -> str:
    rows, ranges = [], fitted()["range"]
    for name, title in (("dense", "Dense"), ("moe", "Large MoE"), ("small_moe", "Small MoE")):
        low, high = ranges[name]
        held_out = [each for each in speed_ratios("source") if each.size_class == name]
        new = [each for each in scoring.unseen_ratios() if each.size_class == name]
        inside = f"{sum(scoring.is_within(each, ranges) for each in new)} of {len(new)}" if new else "none found"
        share = f"{scoring.share_in_range(held_out):.0%} of {len(held_out)}"
        rows.append([title, f"{1 / high:.2f} to {1 / low:.2f}", share, inside])
    return _table("Models|Days and dollars, over the estimate|Held-out runs inside|Other runs inside", rows)


def _sources() -> str:
    rows = []
    all_runs = [each.measured for each in speed_ratios("")]
    for (source, moe), runs in grouped(all_runs, lambda each: (each.source, each.moe)).items():
        own = [[each for each in speed_ratios(kind) if each.measured in runs] for kind in ("", *HELD_OUT)]
        errors = (f"{error_at(ratios, 0.5):.1%} / {error_at(ratios, 0.9):.1%}" for ratios in own)
        rows.append([f"`{source}`", "MoE" if moe else "dense", len(runs), *errors])
    return _table("Source|Models|Runs|Median / 90th percentile, as fitted|Model held out|Source held out", rows)


def _rankings() -> str:
    found = (ranking_of(sweep, "model") for sweep in sweeps([*measured("speed"), *measured("nanotron")]))
    rows = [[f"`{r.sweep}`", r.runs, f"{r.correlation:.2f}", f"{r.regret:.1%}"] for r in found if r.runs > 2]
    return _table("Sweep|Runs|Rank correlation|The top pick loses", rows)


def _memory() -> str:
    errors = scoring.memory_errors()
    by_sweep = collections.defaultdict(list)
    for each, error in errors:
        by_sweep[f"`{each.sweep}`"].append(error)
    rows = [_memory_row(name, found) for name, found in by_sweep.items()]
    overall = "All, against a median of 1.5% and 95% within 5%"
    rows.append(_memory_row(overall, [error for _, error in errors], most_median=0.015, least_near=0.95))
    return _table("Peak allocation|Runs|Median error|Within 5%|Worst", rows)


def _memory_row(name: str, errors: list[float], most_median: float = 1, least_near: float = 0) -> list[object]:
    median = statistics.median(map(abs, errors))
    near = sum(abs(error) <= 0.05 for error in errors) / len(errors)
    worst = max(errors, key=abs)
    return [name, len(errors), _against(median, 0, most_median), _against(near, least_near, 1, ".0%"), f"{worst:+.1%}"]


def page() -> str:
    ran = [each for each in (*measured("speed"), *measured("nanotron")) if each.cells["outcome"] != "oom"]
    transformers = [each for each in ran if not each.cells["model"].startswith("nemotron_3")]
    estimated, table = sum(bool(each.run) for each in transformers), fitted()
    verdicts: collections.Counter[tuple[str, str | None]] = collections.Counter()
    for each in measured("nanotron"):
        if memory := scoring.layout_of(each, "").memory:
            verdicts[each.cells["outcome"], memory.verdict] += 1
    ooms = sum(each.cells["outcome"] == "oom" for each in measured("nanotron"))
    return TEXT.format(
        unseen_dense=scoring.UNSEEN_MEDIANS["dense",],
        unseen_moe=scoring.UNSEEN_MEDIANS["moe", "small_moe"],
        held_out=_held_out(),
        ranges=_ranges(),
        small=SMALL_MOE / 1e9,
        targets=_targets(),
        estimated=estimated,
        transformers=len(transformers),
        coverage=estimated / len(transformers),
        hybrids=len(ran) - len(transformers),
        constants=sum(map(len, (table["shared"], table["releases"], *table["gpus"].values()))),
        fitted=len(timed()),
        fitted_sweeps=len({each.sweep for each in timed()}),
        sources=_sources(),
        rankings=_rankings(),
        memory=_memory(),
        ooms=ooms,
        caught=ooms - verdicts["oom", "fits"],
        ran=len(measured("nanotron")) - ooms,
        refused=verdicts["ran", "does not fit"],
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        PAGE.write_text(page())
    elif PAGE.read_text() != page():
        print(f"{PAGE.relative_to(ROOT)} is out of date; run make generate", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
