"""Each check of a rehearsal passes on a sound run, and fails on the fault that it is there for."""

import math
from array import array
from dataclasses import replace

import pytest

from pilothouse.rehearsal import checks
from pilothouse.report.history import Attempt, Ending, History, StageHistory
from pilothouse.report.trace import Steps
from pilothouse.status.checkpoints import ListedCheckpoint
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.records.export_record import ExportRecord

BROKEN = Failure(cause="start_up_error", kind="fatal", summary="It broke.", evidence="KeyError: 'x'")


def attempt(first, last, outcome="succeeded", losses=None, norms=None, **more):
    numbers = range(first, last + 1)
    steps = Steps(
        numbers=array("q", numbers),
        losses=array("d", [(losses or {}).get(step, 10 - step / 2) for step in numbers]),
        grad_norms=array("d", [(norms or {}).get(step, 1.0) for step in numbers]),
    )
    return Attempt(ending=Ending(outcome=outcome, failure=BROKEN if outcome == "failed" else None), steps=steps, **more)


def history(*attempts, **more):
    return History(location="", run=None, status="succeeded", attempts=attempts, **more)


def saved(step, **more):
    sound = {"complete": True, "verified": True, "damaged": False, "loss_reproduced": step == 4}
    return ListedCheckpoint(step=step, bytes=1, location="", saved_at=None, **sound | more)


KILLED, RESUMED = attempt(1, 6, "failed"), attempt(5, 8, resumed_from=4)
AGREES = ExportRecord(trainer_loss=7.0, export_loss=7.001, agreement="same")


@pytest.mark.parametrize(
    ("check", "passes"),
    [
        (checks.stage(history(stages=(StageHistory(name="data", outcome="succeeded"),)), "data"), True),
        (checks.stage(history(stages=(StageHistory(name="data", outcome="not started"),)), "data"), False),
        (checks.stage(history(), "export"), False),
        (checks.training(history(KILLED)), True),
        (checks.training(history()), False),
        (checks.training(history(attempt(1, 3, "failed"))), False),
        (checks.training(history(attempt(1, 6, losses={3: math.nan}))), False),
        (checks.training(history(attempt(1, 6, norms={2: 0.0}))), False),
        (checks.resume(history(KILLED, RESUMED)), True),
        (checks.resume(history(attempt(1, 8))), False),
        (checks.resume(history(KILLED, attempt(1, 8))), False),
        (checks.resume(history(KILLED, attempt(5, 5, "failed", resumed_from=4))), False),
        (checks.repeated_steps(KILLED, RESUMED), True),
        (checks.repeated_steps(KILLED, attempt(5, 8, losses={6: 7.02})), False),
        (checks.repeated_steps(KILLED, attempt(5, 8, norms={5: 1.05})), False),
        (checks.repeated_steps(KILLED, attempt(7, 8)), False),
        (checks.proof([saved(4), saved(8)]), True),
        (checks.proof([saved(4, loss_reproduced=False), saved(8)]), False),
        (checks.checksums([saved(4), saved(8)]), True),
        (checks.checksums([saved(4), saved(8, damaged=True)]), False),
        (checks.checksums([saved(4, verified=False), saved(8)]), False),
        (checks.checksums([saved(4), saved(8, damaged=None)]), False),
        (checks.checksums([saved(4)]), False),
        (checks.agreement(AGREES), True),
        (checks.agreement(replace(AGREES, agreement="doubtful")), True),
        (checks.agreement(ExportRecord()), False),
    ],
    ids=lambda each: getattr(each, "name", None),
)
def test_a_check(check, passes):
    assert check.passed is passes and check.detail


def test_a_failure_shows_the_trainers_own_error():
    stages = (StageHistory(name="import", outcome="failed", failure=BROKEN),)
    for check in (checks.training(history(attempt(1, 0, "failed"))), checks.stage(history(stages=stages), "import")):
        assert "KeyError" in check.detail
