"""`pilothouse tune`."""

import functools
import math
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from pilothouse.cli.options import AsJson, Context, Kubeconfig, Price, SkipChecks, takes_recipe
from pilothouse.cli.output import print_json, print_table, say
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError
from pilothouse.interrupts import stoppable
from pilothouse.planning.forecast import estimate_json, sizes_json
from pilothouse.planning.formatting import budget_lines, tuning_label
from pilothouse.sweeps.backends import Backend, ClusterBackend, LocalBackend
from pilothouse.sweeps.records import open_records, write_file
from pilothouse.sweeps.scheduler import live_releases
from pilothouse.sweeps.trial_values import recipe_text
from pilothouse.sweeps.tuner import TrialOutcome, Tuner
from pilothouse.sweeps.verdicts import PENDING, CaseResult
from pilothouse.text import at_home, printable
from pilothouse.values.inputs import value_of
from pilothouse.values.phases import has_phases
from pilothouse.values.site import price_for
from pilothouse.values.tables import platform_name
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.telemetry.throughput import WARM_UP_STEPS, figure

RECIPE = "best.yaml"


@takes_recipe()
def tune(
    request: Request,
    trials: Annotated[int, typer.Option(min=1, max=100, help="How many layouts to try, including the run's own.")] = 5,
    gpu_hours: Annotated[
        float | None, typer.Option(help="A budget for all trials. No trial starts that is likely to exceed it.")
    ] = None,
    trial_steps: Annotated[
        int, typer.Option(min=WARM_UP_STEPS + 2, max=10_000, help="How many steps each trial runs.")
    ] = 20,
    local: Annotated[bool, typer.Option("--local", help="Run the trials on this machine.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="The folder for progress and the recipe. Default: runs/tune-NAME.")
    ] = None,
    price: Price = None,
    skip_checks: SkipChecks = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Find the fastest parallel layout for a run by trying a few, and write it as a recipe.

    The global batch size and the precision are not changed. It exits 1 if no trial succeeds.
    If it is interrupted, repeat the command to continue.
    """
    if has_phases(request):
        raise InputError(
            "tune tries the layouts of one run, and these values have phases; `pilothouse plan --suggest` lists "
            "layouts for each. To try one phase's, add --set phases=null and its GPUs, sequence length, task and data"
        )
    if gpu_hours is not None and not 0 < gpu_hours < math.inf:
        raise InputError(f"--gpu-hours {gpu_hours:g} is not a valid budget; give a number above 0")
    local = local or platform_name(str(value_of(request, "platform") or "a4x")) == "local"
    out = at_home(out or Path("runs", f"tune-{request.name}")).resolve()
    dollars = price_for(price)
    tuner = Tuner(request, out, steps=trial_steps, local=local)
    warn = functools.cache(lambda text: say(f"warning: {printable(text)}"))
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    backend: Backend = LocalBackend(out) if local else ClusterBackend(target, not skip_checks, warn)
    interrupted = False
    with open_records(out, tuner.name) as folder:
        try:
            with stoppable():
                for outcome in tuner.run(folder, backend, trials, gpu_hours, _show):
                    result = f"{figure(outcome.trial.rate)} tokens/s/GPU" if outcome.trial.rate else outcome.reason
                    origin = ", from an earlier command" if outcome.reused else ""
                    say(printable(f"{outcome.name}: {result}{origin}"))
        except KeyboardInterrupt:
            interrupted = True
        finally:
            recipe = _write_recipe(tuner, out / RECIPE)
            left = [run.release for run in live_releases(folder)]
            if left:
                stop = f"pilothouse matrix stop {tuner.name} --out {shlex.quote(str(out))}"
                say(f"Still on the cluster: {', '.join(left)}. `{stop}` removes it.")
    stopped = "it was interrupted; repeat the command to continue" if interrupted else tuner.stop_reason
    whole = tuner.forecast(dollars)
    if as_json:
        best = {**_trial_json(tuner, tuner.best), "recipe": str(recipe)} if tuner.best else None
        listed = [_trial_json(tuner, each) for each in tuner.outcomes]
        forecast = estimate_json(whole, whole.plan.run, whole.estimate) if whole else None
        hours = round(tuner.gpu_hours, 4)
        print_json({"best": best, "trials": listed, "gpu_hours": hours, "stopped": stopped, "forecast": forecast})
    elif tuner.outcomes:
        _print_trials(tuner)
        lines = list(budget_lines(whole)) if whole else []
        if lines:
            print("\nThe whole run with the fastest layout:", *lines, sep="\n  ")
    say(f"\nStopped after {counted(len(tuner.outcomes), 'trial')} and {tuner.gpu_hours:.3g} GPU-hours: {stopped}.")
    if recipe:
        say(f"The fastest is in {recipe}; give that file to `pilothouse deploy` or `pilothouse run`.")
    else:
        say("No trial succeeded, so there is no recipe.")
    if interrupted:
        raise typer.Exit(130)
    raise typer.Exit(0 if recipe else 1)


def _show(result: CaseResult) -> None:
    if result.status == PENDING and result.step is None:
        say(printable(f"{result.name}: {result.reason}"))


def _write_recipe(tuner: Tuner, path: Path) -> Path | None:
    best = tuner.best
    if not best:
        return None
    heading = (
        f"The fastest of {counted(len(tuner.outcomes), 'trial')}: {figure(best.trial.rate)} tokens/s/GPU, measured."
    )
    text, secrets = recipe_text(tuner.given, best.trial.layout.values, heading)
    write_file(path, text)
    if secrets:
        say(printable(f"notice: the recipe leaves secrets out, so give these again: {', '.join(secrets)}"))
    return path


def _speedup(tuner: Tuner, outcome: TrialOutcome) -> float | None:
    start = next((each.trial.rate for each in tuner.outcomes if each.trial.layout is tuner.start), 0)
    return outcome.trial.rate / start if start and outcome.trial.rate else None


def _status(outcome: TrialOutcome) -> str:
    if outcome.trial.rate:
        return "passed"
    return "out of memory" if outcome.trial.out_of_memory else "failed"


def _trial_json(tuner: Tuner, outcome: TrialOutcome) -> dict[str, Any]:
    layout = outcome.trial.layout
    return {
        "name": outcome.name,
        "start": layout is tuner.start,
        **sizes_json(layout.run),
        "set": list(layout.sets),
        "status": _status(outcome),
        "reason": outcome.reason or None,
        "expected_tokens_per_s_per_gpu": outcome.expected,
        "tokens_per_s_per_gpu": outcome.trial.rate or None,
        "speedup": _speedup(tuner, outcome),
        "gpu_hours": round(outcome.gpu_hours, 4),
        "artifacts": outcome.artifacts or None,
        "reused": outcome.reused,
    }


def _print_trials(tuner: Tuner) -> None:
    rows = []
    for number, each in enumerate(tuner.outcomes, 1):
        run, speedup = each.trial.layout.run, _speedup(tuner, each)
        rates = [figure(rate) if rate else "" for rate in (each.expected, each.trial.rate)]
        label = f"{run.layout.label()} {tuning_label(run)}"
        status = "fastest" if each is tuner.best else _status(each)
        rows.append([number, label, run.micro_batch_size, *rates, f"{speedup:.0%}" if speedup else "", status])
    print_table(("#", "Layout", "MBS", "Expected", "Tokens/s/GPU", "Of the start", "Result"), rows)
