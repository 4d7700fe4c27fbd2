"""A process that sends a curve's points to Weights & Biases, so that nothing else ever waits for W&B.

W&B drops a step below the last one, and two ordinary writers overwrite each other's rows. So the step is a value like
the others, and every writer uses the shared mode. Each row has the time of its last point, and W&B's summary then says
where to go on after an outage.
"""

import contextlib
import itertools
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.curve_points import SCORES, TRAINING, Point, points_in
from pilothouse_pod.records.log_lines import say_in_rank
from pilothouse_pod.records.redaction import Redactor

POLL_S, RETRY_S = 5, 60
# W&B would upload the output, the command line and the code, with no secret masked.
PRIVATE = {"console": "off", "x_disable_meta": True, "disable_git": True, "save_code": False}


@dataclass(frozen=True, kw_only=True)
class Job:
    init: dict[str, Any] = field(default_factory=dict)  # for wandb.init
    stored: str = ""  # the folder of the points in the artifacts
    live: str = ""  # the folder to which a trainer in this pod adds more
    kinds: tuple[str, ...] = (TRAINING,)  # without TRAINING, a trainer elsewhere owns the W&B run's state
    offline_folder: str = ""  # for WANDB_MODE=offline, where only points after `began_at` are new
    began_at: float = 0.0


class Sender:
    def __init__(self, job: Job, folder: Path) -> None:
        """`folder` is for W&B's own files."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "job.json").write_bytes(jsonform.dump(job))
        env = {name: value for name, value in os.environ.items() if name not in ("RANK", "TORCHELASTIC_RUN_ID")}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(Path(__file__).parents[3])]))
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=folder,
            env=env,
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # its errors would be taken for the trainer's
            start_new_session=True,
        )

    def stop(self, within_s: float, *, failed: bool = False) -> bool:
        """Returns whether it has ended by itself in that time."""
        if self._process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(b"1" if failed else b"0", within_s)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait() == 0


def _send(job: Job) -> None:
    import wandb

    offline = os.environ.get("WANDB_MODE", "online") not in ("online", "shared", "run")
    settings = wandb.Settings(
        **PRIVATE,
        **({} if offline else {"mode": "shared", "resume": "allow"}),
        **({} if job.live else {"x_disable_stats": True}),
        x_primary=bool(job.live),
        x_update_finish_state=TRAINING in job.kinds,
    )
    named = {"id": os.environ["WANDB_RUN_ID"]} if os.environ.get("WANDB_RUN_ID") else {}
    run = wandb.init(**job.init | named, dir=job.offline_folder if offline else ".", settings=settings)
    if job.live and not offline:
        say_in_rank(f"logging to W&B at {run.url}")
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    sent_until = {}
    for kind in (TRAINING, SCORES):
        run.define_metric(f"logged_at/{kind}", hidden=True)
        sent_until[kind] = job.began_at if offline else run.summary.get(f"logged_at/{kind}") or 0

    def log(kind: str, points: Iterable[Point]) -> None:
        new = (point for point in points if point.values and point.at > sent_until[kind])
        for step, group in itertools.groupby(new, lambda point: point.step):
            row: dict[str, float] = {}
            for point in group:
                row |= {**point.values, "step": step, f"logged_at/{kind}": point.at, "_timestamp": point.at}
            run.log(row)

    for kind in job.kinds:
        with contextlib.suppress(OSError):  # what is live can still go
            log(kind, _stored(job, kind, sent_until[kind]))
    read: dict[Path, int] = {}
    while job.live:
        is_last = _is_told_to_stop(POLL_S)
        log(TRAINING, _added(Path(job.live), read))
        if is_last:
            break
        run.summary.get("step")  # raises if the client's own process has died, which `log` does not
    run.finish(exit_code=int(os.read(0, 1) != b"0"))


def _stored(job: Job, kind: str, after: float) -> Iterator[Point]:
    files = sorted(Path(job.stored).glob(f"{kind}-*.jsonl")) if job.stored else []
    if kind == SCORES:
        yield from sorted((point for file in files for point in points_in(file.read_bytes())), key=lambda each: each.at)
        return
    for file, later in itertools.zip_longest(files, files[1:]):
        is_sent = later and float(later.stem.partition("-")[2]) <= after
        if not (is_sent or (job.live and Path(job.live, file.name).exists())):
            yield from points_in(file.read_bytes())


def _added(folder: Path, read: dict[Path, int]) -> Iterator[Point]:
    for file in sorted(folder.glob("*.jsonl")):
        start = read.get(file, 0)
        if file.stat().st_size > start:
            data = file.read_bytes()
            read[file] = data.rfind(b"\n") + 1
            yield from points_in(data[start : read[file]])


def _is_told_to_stop(within_s: float) -> bool:
    return bool(select.select([0], [], [], within_s)[0])


def _try(job: Job, *, warns: bool) -> int:
    """In a child, since the client cannot recover from every failure."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        _send(job)
    except Exception as error:
        if warns:
            why = Redactor(os.environ).text(" ".join(repr(error).split()))[:300]
            say_in_rank(f"warning: cannot log to W&B now, and will catch up later: {why}")
        os._exit(1)
    os._exit(0)


def main() -> int:
    job = jsonform.load(Job, json.loads(Path("job.json").read_bytes()))
    is_first = True
    while True:
        is_last = _is_told_to_stop(0) or not job.live
        code = _try(job, warns=is_first)
        if is_last or not code:
            return code
        is_first = False
        _is_told_to_stop(RETRY_S)


if __name__ == "__main__":
    sys.exit(main())
