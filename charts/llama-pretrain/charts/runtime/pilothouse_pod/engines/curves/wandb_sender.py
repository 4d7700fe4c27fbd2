"""A process that sends a curve's points to Weights & Biases, so that nothing else ever waits for W&B.

W&B drops a step below the last one, and two ordinary writers overwrite each other's rows. So the step is a value like
the others, and every writer uses the shared mode. W&B's summary has the time of the last point that was sent, and so
says where to go on after an outage.
"""

import contextlib
import io
import itertools
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.curve_points import SCORES, TRAINING, Point, points_in
from pilothouse_pod.records.log_lines import say_in_rank
from pilothouse_pod.records.redaction import Redactor

POLL_S, RETRY_S = 5, 60
_SAVES = "saves.jsonl"
# W&B would upload the output, the command line and the code, with no secret masked.
PRIVATE = {"console": "off", "x_disable_meta": True, "disable_git": True, "save_code": False}


@dataclass(frozen=True, kw_only=True)
class Job:
    init: dict[str, Any] = field(default_factory=dict)  # for wandb.init
    stored: str = ""  # the folder of the points in the artifacts
    live: str = ""  # the folder to which a trainer in this pod adds more
    log: str = ""  # the folder of this pod's log, whose secrets are masked
    kinds: tuple[str, ...] = (TRAINING,)  # without TRAINING, a trainer elsewhere owns the W&B run's state
    offline_folder: str = ""  # for WANDB_MODE=offline, where only points after `began_at` are new
    began_at: float = 0.0


class Sender:
    def __init__(self, job: Job, folder: Path) -> None:
        """`folder` is for W&B's own files."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        (folder / "job.json").write_bytes(jsonform.dump(job))
        env = {name: value for name, value in os.environ.items() if name not in ("RANK", "TORCHELASTIC_RUN_ID")}
        if "WANDB_API_KEY" in env:  # a Secret that was made from a file ends in a newline
            env["WANDB_API_KEY"] = env["WANDB_API_KEY"].strip()
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(Path(__file__).parents[3])]))
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=folder,
            env=env,
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # its errors would be taken for the trainer's
            start_new_session=True,
        )

    def add_checkpoint(self, step: int, path: str, location: str) -> None:
        with (self._folder / _SAVES).open("a") as file:
            print(json.dumps([step, path, location]), file=file)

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
    had_until = dict(sent_until)  # only that filters, as a clock may be set back

    def log(kind: str, points: Iterable[Point]) -> None:
        before = sent_until[kind]
        new = (point for point in points if point.values and point.at > had_until[kind])
        for step, group in itertools.groupby(new, lambda point: point.step):
            row = {f"logged_at/{kind}": sent_until[kind]}  # not its own time, as the summary may arrive without it
            for point in group:
                row |= {**point.values, "step": step, "_timestamp": point.at}
            sent_until[kind] = row["_timestamp"]
            run.log(row)
        if sent_until[kind] != before:
            run.summary[f"logged_at/{kind}"] = sent_until[kind]

    for kind in job.kinds:
        with contextlib.suppress(OSError):  # what is live can still go
            log(kind, _stored(job, kind, sent_until[kind]))
    points, output, saves = _Tail(Path(job.live), "*.jsonl"), _Tail(Path(job.log), "log-*"), _Tail(Path(), _SAVES)
    pool, artifacts = futures.ThreadPoolExecutor(1), list[futures.Future[None]]()
    while job.live:
        is_last = _is_told_to_stop(POLL_S)
        log(TRAINING, (point for line in points.lines() for point in points_in(line)))
        for line in output.lines():
            run.write_logs(line.partition(b" ")[2].decode(errors="replace"))  # without its time
        artifacts += [pool.submit(_log_checkpoint, run, *json.loads(line)) for line in saves.lines()]
        if is_last:
            break
        run.summary.get("step")  # raises if the client's own process has died, which `log` does not
    futures.wait(artifacts, POLL_S)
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


class _Tail:
    """Follows files that are written one after another. It keeps the newest open, as that may be deleted once full."""

    def __init__(self, folder: Path, pattern: str) -> None:
        self._folder, self._pattern, self._name, self._rest = folder, pattern, "", b""
        self._file: BinaryIO = io.BytesIO()

    def lines(self) -> Iterator[bytes]:
        """The whole ones that have been added."""
        later = sorted(path for path in self._folder.glob(self._pattern) if path.name > self._name)
        yield from self._read()
        for path in later:
            with contextlib.suppress(FileNotFoundError):
                self._file, self._name, self._rest = path.open("rb"), path.name, b""
                yield from self._read()

    def _read(self) -> list[bytes]:
        *lines, self._rest = (self._rest + self._file.read()).split(b"\n")
        return lines


def _log_checkpoint(run: Any, step: int, path: str, location: str) -> None:
    """As Bridge does it. That lists the checkpoint's files, which is slow on a bucket."""
    import wandb

    try:
        artifact = wandb.Artifact(Path(path).parent.stem, "model", metadata={"iteration": step, "location": location})
        artifact.add_reference(f"file://{path}", checksum=False)
        run.log_artifact(artifact, aliases=[Path(path).stem])
    except Exception as error:
        _warn(f"W&B has no artifact for {location}", error)


def _warn(text: str, error: Exception) -> None:
    say_in_rank(f"warning: {text}: {Redactor(os.environ).text(' '.join(repr(error).split())):.300}")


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
            _warn("cannot log to W&B now, and will catch up later", error)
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
