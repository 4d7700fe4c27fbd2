"""A seeded soak: a local run meets 30 real faults, and must end with the losses of an undisturbed one."""

import contextlib
import os
import random
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from harness import Figure

from pilothouse.local.pods import LocalPod
from pilothouse.paths import CHART
from pilothouse.report.build import report_for
from support.faults import CAUSES, Saboteur, survivable
from support.launchers import run_request

SEED = 405
FAULTS = 30
RESTARTING = FAULTS - 3  # the other three: a late rank 0, and an artifact folder that is unwritable and then full
STEPS = 6 * RESTARTING
LATE_START = '((JOB_COMPLETION_INDEX == 0 && PILOTHOUSE_RESTART_ATTEMPT == 3)) && sleep 15\nexec bash "{}" "$@"\n'


class _Soak(Saboteur):
    def __init__(self, faults: list[tuple[str, int, int]], out: Path) -> None:
        super().__init__(faults)
        self.out = out
        self.teardowns: list[float] = []
        self.complaints: set[str] = set()
        self.attempt = 0

    def started(self, stage: str, attempt: int, pods: list[LocalPod]) -> None:
        super().started(stage, attempt, pods)
        self.attempt = attempt
        if attempt in (5, 9):
            threading.Thread(target=self._break_artifacts, args=(attempt == 9,)).start()

    def output(self, pod: LocalPod, lines: bytes) -> None:
        super().output(pod, lines)
        if b"cannot write to the artifact folder" in lines:
            self.complaints.add("full" if b"No space left" in lines else "unwritable")

    def event(self, text: str) -> None:
        """The runner reports a restart once every pod is gone."""
        fault, at, _ = self.struck[-1]
        if fault in ("kill-rank", "kill-in-save"):
            self.teardowns.append(time.monotonic() - at)

    def _break_artifacts(self, full: bool) -> None:
        with _full(self.out) if full else _unwritable(self.out):
            time.sleep(4)


@contextlib.contextmanager
def _unwritable(out: Path) -> Iterator[None]:
    (out / "pods").rename(out / "aside")
    (out / "pods").touch()  # stops even root
    yield
    (out / "pods").unlink()
    (out / "aside").rename(out / "pods")


@contextlib.contextmanager
def _full(out: Path) -> Iterator[None]:
    """A real ENOSPC needs a file system of its own, and so root. Other users get the unwritable folder twice."""
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "full", out / "pods"]).returncode:
        with _unwritable(out):
            yield
        return
    try:
        (out / "pods/filler").write_bytes(b"x" * 4096)
        yield
    finally:
        subprocess.run(["umount", "--lazy", out / "pods"], check=True)


def measure() -> list[Figure]:
    chance = random.Random(SEED)
    kinds = (list(CAUSES) * RESTARTING)[:RESTARTING]
    chance.shuffle(kinds)
    faults = [(kind, chance.randrange(2), chance.randrange(2)) for kind in kinds]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        calm = run_request(
            survivable(STEPS, folder / "calm-checkpoints", **{"workload.arguments": []}), folder / "calm"
        )
        soak = _Soak(faults, folder / "soak")
        launcher = LATE_START.format(CHART / "launcher.sh")
        run = run_request(survivable(STEPS, folder / "checkpoints", workload_launcher=launcher), soak.out, soak)
        assert run.outcome.succeeded, run.outcome.reason
        assert len(soak.struck) == RESTARTING and "unwritable" in soak.complaints
        expected, losses = (report_for(str(each.out)).to_json()["loss"] for each in (calm, run))
        assert losses.keys() == expected.keys()
        error = max(abs(losses[step] - expected[step]) for step in expected)
        missing = RESTARTING + 1 - len(run.attempts)
        detail = f"{STEPS} steps, {len(run.attempts)} attempts; artifact folder {' and '.join(sorted(soak.complaints))}"
        times = f"slowest of {len(soak.teardowns)}; quickest {min(soak.teardowns):.1f} s"
        return [
            Figure(f"Largest loss difference after {FAULTS} faults", error, "", 1e-6, detail),
            Figure("Attempts missing from the logs", abs(missing), "", 0),
            Figure("Processes left", len(run.leftovers), "", 0),
            Figure("From a rank's death to every pod gone", max(soak.teardowns), "s", 5, times),
        ]
