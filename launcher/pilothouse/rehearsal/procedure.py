"""A rehearsal from start to end: check the real values, make a small copy, run it with one kill, and judge it."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.local import library
from pilothouse.local.machine import this_machine
from pilothouse.local.pods import LocalPod
from pilothouse.local.runner import EVALUATION, Watcher, local_request, run_locally
from pilothouse.planning.default_layout import with_layout
from pilothouse.planning.estimated_phases import storage_warning
from pilothouse.rehearsal import benchmarks, checks, copying, shrinking, small_run
from pilothouse.rehearsal.results import RECORD, Check, Findings
from pilothouse.releases.deploy import require_valid_plans
from pilothouse.report.build import report_for
from pilothouse.status.checkpoints import folder_of, list_checkpoints
from pilothouse.text import at_home
from pilothouse.values.inputs import value_of
from pilothouse.values.phases import texts_once
from pilothouse.values.rendering import Rendered, render_all
from pilothouse_pod.records import export_record, jsonform
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.engines import engine_of, has_newer_bridge
from pilothouse_pod.spec.run import BEFORE_TRAINING, Run

Say = Callable[[str], None]
_DOING = {
    "import": "Importing the weights.",
    "data": "Preparing the data.",
    "export": "Exporting.",
    EVALUATION: "Scoring.",
}


def rehearse(
    request: Request, out: Path | None, *, force: bool = False, dry_run: bool = False, say: Say = lambda _: None
) -> Findings:
    """`out` becomes the copy's artifact folder. With `dry_run`, only the real values are checked."""
    findings = Findings()
    out = at_home(out or Path("runs", f"{request.name}-rehearsal-{time.strftime('%Y%m%d-%H%M%S')}")).resolve()
    try:
        real = _check_values(request, out, force, findings)
    except InputError as error:
        findings.checks.append(Check("values", False, str(error)))
        return findings
    for each in real:
        _require_rehearsable(each.run)
    findings.not_tried += texts_once({each.run.phase.name: small_run.not_tried(each.run) for each in real})
    if real[0].has_own_launcher:
        findings.not_tried.append("your workload_launcher")
    if dry_run:
        return findings
    library.require(newer=any(has_newer_bridge(each.run) for each in real))
    _make_empty(out)
    findings.folder = str(out)
    say("Shrinking the model, and sampling the data.")
    small = _small_copy(real, value_of(request, "workload.hfToken") or None, out / "inputs", findings)
    if small:
        progress = _Progress(say)
        run_locally(small, out, progress)
        findings.device = "cuda" if all(map(this_machine().trains_on_gpus, progress.runs.values())) else "cpu"
        say("Checking what the run left.")
        for name, run in progress.runs.items():
            findings.checks += [check.of_phase(name) for check in _judge(run, progress.stages[name])]
            if findings.passed and EVALUATION in progress.stages[name]:
                scored = benchmarks.check(run, report_for(run.artifacts.folder).history, findings)
                findings.checks += [scored.of_phase(name)] if scored else []
        untrained = [
            name for name, run in progress.runs.items() if run.training_stage.name not in progress.stages[name]
        ]
        if untrained and findings.passed:
            findings.checks.append(Check("train", False, "it never started").of_phase(untrained[0]))
        elif any(untrained):
            findings.not_tried.insert(0, f"the training of {', '.join(untrained)}, as the copy had failed")
    (out / RECORD).write_text(json.dumps(findings.to_json(), indent=2) + "\n")
    return findings


def _check_values(request: Request, out: Path, force: bool, findings: Findings) -> list[Rendered]:
    """As `deploy` does. But a user may have no bucket yet, and data that is only on this machine."""

    def check(each: Request) -> tuple[list[Rendered], tuple[str, ...]]:
        phases = render_all(each)
        return phases, require_valid_plans(phases, force)

    try:
        phases, warnings = with_layout(request, check, lambda _: None)
    except InputError as refusal:
        phases, warnings = with_layout(local_request(request, out), check, lambda _: None)
        findings.warnings.append(storage_warning(refusal))
    findings.warnings += warnings
    for run in (each.run for each in phases):
        what = f"{run.model.name} {run.task} in {run.precision}" if run.model else run.name
        where = f"{run.layout.label()} on {counted(run.gpus, 'GPU')} ({run.platform.name})"
        length = counted(run.epochs, "epoch") if run.epochs else counted(run.own_steps, "step")
        findings.checks.append(Check("values", True, f"{what}, {where}, {length}").of_phase(run.phase.name))
    return phases


def _require_rehearsable(run: Run) -> None:
    if not (engine_of(run).has_script and run.model):
        way_out = "`pilothouse run` starts it on this machine" if not run.preset else "set training.engine=bridge"
        raise InputError(f"a rehearsal is for the bridge engine, and this run has the {run.engine} engine; {way_out}")
    shrinking.require_known_family(run.model)


def _make_empty(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise InputError(f"--out {out} is not empty, and a rehearsal starts from nothing; choose another folder")
    except OSError as error:
        raise InputError(f"cannot make the folder {out}: {error.strerror}; choose another --out") from error


def _small_copy(real: list[Rendered], token: str | None, folder: Path, findings: Findings) -> Request | None:
    """Writes its inputs to `folder`. None if the real ones are at fault."""
    inputs = copying.gather(real, token, folder, findings)
    if not inputs:
        return None
    first = inputs[0]
    weights = folder / "weights" if small_run.imports_weights(first.run) else None
    if weights:
        weights.mkdir()
        (weights / "config.json").write_text(json.dumps(first.config, indent=2))
        made = _with_transformers("import", "weights", weights)
        if not made.passed:
            findings.checks.append(made.of_phase(first.run.phase.name))
            return None
    return small_run.small_request(inputs, weights)


def _judge(run: Run, started: list[str]) -> Iterator[Check]:
    """Of the stages that were started. Ends at a failure that leaves nothing for the later checks to look at."""
    if not started:
        return
    history = report_for(run.artifacts.folder).history
    yield from (checks.stage(history, name) for name in started if name in BEFORE_TRAINING)
    if run.training_stage.name not in started:
        return
    if run.phase.parent:
        steps = checks.training(history, run.steps), checks.hand_over(history, run)
    else:
        steps = checks.training(history), checks.resume(history)
    for check in steps:
        yield check
        if not check.passed:
            return
    checkpoints = list_checkpoints(folder_of(run), verify=True)
    if run.phase.parent:
        yield checks.checksums(checkpoints, [run.steps])
    else:
        yield from (checks.repeated_steps(*history.attempts[:2]), checks.proof(checkpoints))
        yield checks.checksums(checkpoints)
    if not run.export.folder:
        return
    exported, folder = checks.stage(history, "export"), Path(run.export.folder)
    yield exported
    if exported.passed:
        record = json.loads((folder / export_record.RECORD).read_bytes())
        yield checks.agreement(jsonform.load(export_record.ExportRecord, record))
        yield _with_transformers("generate", "generate", folder, *(["--code"] if run.trust_remote_code else []))


def _with_transformers(name: str, *arguments: str | Path) -> Check:
    program = [sys.executable, "-P", Path(__file__).with_name("model_files.py"), *arguments]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(program, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    said = (done.stderr if done.returncode else done.stdout).strip()
    return Check(name, not done.returncode, said.rpartition("\n")[2] or f"it exited with {done.returncode}")


class _Progress(Watcher):
    def __init__(self, say: Say) -> None:
        self._say, self._phase = say, ""
        self.runs: dict[str, Run] = {}  # by phase
        self.stages: dict[str, list[str]] = defaultdict(list)  # those that were started

    def rendered(self, rendered: Rendered) -> None:
        self.runs[rendered.run.phase.name] = rendered.run

    def phase(self, name: str) -> None:
        self._phase = name

    def started(self, stage: str, attempt: int, pods: list[LocalPod]) -> None:
        run, where = self.runs[self._phase], f"Phase {self._phase}: " if self._phase else ""
        if not attempt:
            self.stages[self._phase].append(stage)
        if stage == run.training_stage.name:
            kill = "" if run.phase.parent else f", to be killed after step {small_run.KILLED_AFTER}"
            self._say(where + ("Resuming." if attempt else f"Training{kill}."))
        elif stage == "export" or not attempt:
            self._say(where + _DOING[stage])
