"""A rehearsal from start to end: check the real values, make a small copy, run it with one kill, and judge it."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pilothouse.clients.request import Request
from pilothouse.errors import InputError, PilothouseError
from pilothouse.local import library
from pilothouse.local.machine import this_machine
from pilothouse.local.pods import LocalPod
from pilothouse.local.runner import Watcher, local_request, run_locally
from pilothouse.planning.default_layout import with_layout
from pilothouse.rehearsal import checks, shrinking, small_run
from pilothouse.rehearsal.places import Places
from pilothouse.rehearsal.results import RECORD, Check, Findings
from pilothouse.rehearsal.samples import Sampler
from pilothouse.rehearsal.tokenizer import copy_tokenizer
from pilothouse.releases.deploy import require_valid_plan
from pilothouse.report.build import report_for
from pilothouse.status.checkpoints import folder_of, list_checkpoints
from pilothouse.text import at_home
from pilothouse.values.inputs import value_of
from pilothouse.values.rendering import Rendered, render
from pilothouse_pod.data.files import DataError
from pilothouse_pod.records import export_record, jsonform
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.engines import engine_of, has_newer_bridge
from pilothouse_pod.spec.run import Run

Say = Callable[[str], None]
_DOING = {"import": "Importing the weights.", "data": "Preparing the data.", "export": "Exporting."}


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
    _require_rehearsable(real.run)
    findings.not_tried += small_run.not_tried(real.run)
    if real.has_own_launcher:
        findings.not_tried.append("your workload_launcher")
    if dry_run:
        return findings
    library.require(newer=has_newer_bridge(real.run))
    _make_empty(out)
    findings.folder = str(out)
    say("Shrinking the model, and sampling the data.")
    small = _small_copy(real, value_of(request, "workload.hfToken") or None, out / "inputs", findings)
    if small:
        progress = _Progress(say)
        run_locally(small, out, progress)
        findings.device = "cuda" if this_machine().trains_on_gpus(progress.run) else "cpu"
        say("Checking what the run left.")
        findings.checks += _judge(progress.run, out)
    (out / RECORD).write_text(json.dumps(findings.to_json(), indent=2) + "\n")
    return findings


def _check_values(request: Request, out: Path, force: bool, findings: Findings) -> Rendered:
    """As `deploy` does. But a user may have no bucket yet, and data that is only on this machine."""

    def check(each: Request) -> tuple[Rendered, tuple[str, ...]]:
        rendered = render(each)
        return rendered, require_valid_plan(rendered, force)

    try:
        rendered, warnings = with_layout(request, check, lambda _: None)
    except InputError as refusal:
        rendered, warnings = with_layout(local_request(request, out), check, lambda _: None)
        findings.warnings.append(
            f"before a deployment, the run needs its storage on the cluster: {_of_storage(refusal)}"
        )
    findings.warnings += warnings
    run = rendered.run
    what = f"{run.model.name} {run.task} in {run.precision}" if run.model else run.name
    where = f"{run.layout.label()} on {counted(run.gpus, 'GPU')} ({run.platform.name})"
    length = counted(run.epochs, "epoch") if run.epochs else counted(run.steps, "step")
    findings.checks.append(Check("values", True, f"{what}, {where}, {length}"))
    return rendered


def _of_storage(refusal: InputError) -> str:
    """The first of its problems. The others usually have the same cause."""
    return next((line[2:] for line in str(refusal).splitlines() if line.startswith("- ")), str(refusal))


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


def _small_copy(real: Rendered, token: str | None, folder: Path, findings: Findings) -> Request | None:
    """Writes its inputs to `folder`. None if the real ones are at fault."""
    run, places = real.run, Places(real)
    assert run.model
    imports = small_run.imports_weights(run)
    config = shrinking.shrunk(shrinking.real_config(run.model, token, findings), run.model, imports=imports)
    try:
        tokenizer = copy_tokenizer(run, places, token, folder / "tokenizer", findings)
        kind = {"reads_bytes": not tokenizer.name, "templated": tokenizer.has_template}
        sample = Sampler(run, places, folder / "data", findings, **kind).sample()
    except (DataError, PilothouseError, OSError) as error:
        findings.checks.append(Check("sample", False, str(error)))
        return None
    findings.checks.append(Check("sample", True, sample.summary))
    experts = f", {shrinking.EXPERTS} experts" if run.model.experts else ""
    findings.changes[:0] = [
        f"a {config['model_type']} of {shrinking.LAYERS} layers of width {shrinking.HIDDEN}{experts}, and the real "
        f"vocabulary of {run.model.vocab:,}" + (f", with the tokenizer {tokenizer.name}" if tokenizer.name else ""),
        f"{small_run.STEPS} steps of {sample.sequence_length}-token sequences on one rank, at a learning rate of "
        f"{small_run.LEARNING_RATE}",
    ]
    weights = folder / "weights" if imports else None
    if weights:
        weights.mkdir()
        (weights / "config.json").write_text(json.dumps(config, indent=2))
        made = _with_transformers("import", "weights", weights)
        if not made.passed:
            findings.checks.append(made)
            return None
    return small_run.small_request(run, config, tokenizer, sample, weights)


def _judge(run: Run, out: Path) -> Iterator[Check]:
    """Ends at a failure that leaves nothing for the later checks to look at."""
    history = report_for(str(out)).history
    steps = [checks.stage(history, stage.name) for stage in run.stages if stage.name in ("import", "data")]
    for check in (*steps, checks.training(history), checks.resume(history)):
        yield check
        if not check.passed:
            return
    yield checks.repeated_steps(*history.attempts[:2])
    checkpoints = list_checkpoints(folder_of(run), verify=True)
    yield checks.proof(checkpoints)
    yield checks.checksums(checkpoints)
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
    run: Run

    def __init__(self, say: Say) -> None:
        self._say = say

    def rendered(self, rendered: Rendered) -> None:
        self.run = rendered.run

    def started(self, stage: str, attempt: int, pods: list[LocalPod]) -> None:
        if stage == self.run.training_stage.name:
            self._say("Resuming." if attempt else f"Training, to be killed after step {small_run.KILLED_AFTER}.")
        elif stage == "export" or not attempt:
            self._say(_DOING[stage])
