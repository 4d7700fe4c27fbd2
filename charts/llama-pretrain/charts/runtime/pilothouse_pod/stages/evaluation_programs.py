"""Bringing lm-eval and the tasks' data to a pod, and running the evaluation's programs."""

import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.checkpoints.store import has_checkpoint
from pilothouse_pod.data import wheels
from pilothouse_pod.engines.command import OFFLINE
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import exit_codes, jsonform, task_inputs
from pilothouse_pod.records.log_lines import MADE, say
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.records.task_inputs import CACHE_FILE, EXAMPLES_FILE, FETCHED_FILE, REHEARSAL, Fetched
from pilothouse_pod.records.whole_file import replacing, write_whole
from pilothouse_pod.spec.run import Run
from pilothouse_pod.stages.evaluation_harness import PROGRESS, Job, Progress
from pilothouse_pod.stages.preparation import HEARTBEAT_S, Claim

VERSION = "0.4.13"
# All are pure Python, and so serve a data pod on x86 and an evaluation on Arm alike. NVIDIA's images have a fork under
# lm-eval's name, so they go first on the path. The others are fetched only for an image that lacks them.
WHEELS = {
    f"lm_eval=={VERSION}": "5daaa1973bf874005f64f28d3834b875f6886f0d6475878e6a6c821994a5286a",
    "sacrebleu==2.6.0": "3edc1531575cfe4ad04ce53491a9307e234af1c3f805a1f491cbec844229a8a8",
    "portalocker==4.5.0": "a7155dbbf4b07379980cc01bd2cd367bbb5fcf9646703cd9193ed364a9730c1a",
    "tabulate==0.10.0": "f0b0622e567335c8fabaaa659f1b33bcb6ddfe2e496071b743aa113f8774f2d3",
    "colorama==0.4.6": "4f1d9991f5acc0ca119f9d443620b77f9d6b33703e51011c16baf57afb285fc6",
}
PIP_S, FETCH_S, SILENT_S = 120, 30 * 60, 6 * 3600
# Without the last, `datasets` reports each load to a server, even that of a local file.
_QUIET = {"TOKENIZERS_PARALLELISM": "false", "TQDM_MININTERVAL": "60", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
_CACHES = ("HF_DATASETS_CACHE", "HF_HUB_CACHE", "NLTK_DATA")
_OFFLINE = OFFLINE | {"HF_DATASETS_OFFLINE": "1", "HF_EVALUATE_OFFLINE": "1"}


class ProgramError(Exception):
    pass


class Programs:
    """Their output goes to `log`. Only the data stage has a `claim`, and its own log does not get their errors."""

    def __init__(self, run: Run, env: Mapping[str, str], scratch: Path, claim: Claim | None = None) -> None:
        self.run, self.env, self.scratch = run, dict(env), scratch
        self._claim, self._echoes = claim, not claim
        self.log: deque[str] = deque(maxlen=2000)
        self._redactor = Redactor(os.environ, run.arguments, run.secret_env)
        self._has_harness = False

    def lines(self, argv: Sequence[str], env: Mapping[str, str], deadline: float = float("inf")) -> Iterator[str]:
        """Runs a module, and yields the text of each `Progress` line. Raises ProgramError if it fails or hangs."""
        file, last, rest = self.scratch / "output.txt", "", b""
        with file.open("wb") as output, file.open("rb") as written:
            command = [sys.executable, "-m", *argv]
            child = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
            told_at = time.monotonic()
            try:
                while True:
                    code, now = child.poll(), time.monotonic()
                    *lines, rest = (rest + written.read() + (b"" if code is None else b"\n")).split(b"\n")
                    for raw in lines:
                        line = raw.decode(errors="replace").rstrip().rpartition("\r")[2]
                        if line.startswith(PROGRESS):
                            yield line.removeprefix(PROGRESS)
                        elif line and not MADE.match(line):  # which would name a draft
                            self.log.append(self._redactor.text(line))
                            if self._echoes:
                                print(self.log[-1], flush=True)
                            if not line.startswith((" ", "pilothouse: stage ")):
                                last = self.log[-1].removeprefix("pilothouse: ")
                    if code is not None:
                        break
                    if now > deadline or time.time() - file.stat().st_mtime > SILENT_S:
                        raise ProgramError("it took too long")
                    if self._claim and now > told_at + HEARTBEAT_S:
                        told_at = now
                        with suppress(OSError):
                            self._claim.renew()
                    time.sleep(0.1)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        if code:
            raise ProgramError(f"it was killed by signal {-code}" if code < 0 else last[:400])

    def harness(self, job: Job, *, online: bool, deadline: float = float("inf")) -> Iterator[Progress]:
        """Each task ends with one that is `done`. If a task takes the process down, the rest get another."""
        left = list(job.tasks)
        while left:
            begun = ""
            try:
                self.bring_harness()
                (self.scratch / "job.json").write_bytes(jsonform.dump(replace(job, tasks=tuple(left))))
                argv = [Job.__module__, str(self.scratch / "job.json")]
                for line in self.lines(argv, self._harness_env(online), deadline):
                    progress = jsonform.load(Progress, json.loads(line))
                    begun = "" if progress.done else progress.task
                    left = [task for task in left if task != progress.task or not progress.done]
                    yield replace(progress, failure=self._redactor.text(progress.failure))
                raise ProgramError("it left early")
            except ProgramError as error:
                blamed = [begun] if begun and time.monotonic() < deadline else left
                left = [task for task in left if task not in blamed]
                yield from (Progress(task=task, failure=f"lm-eval failed: {error}") for task in blamed)

    def _harness_env(self, online: bool) -> dict[str, str]:
        given = () if REHEARSAL in self.env else self.run.user_env
        env = {name: value for name, value in self.env.items() if name not in _OFFLINE or name in given}
        # The user's cache may have been filled by hand. It may also be empty in each new pod, so it is never offline.
        has_own_cache = bool({"HF_HOME", "HF_DATASETS_CACHE"} & set(given))
        for name in ("NLTK_DATA",) if has_own_cache else _CACHES:
            if name not in given:
                env[name] = str(self.scratch / "cache" / name.lower())
                os.makedirs(env[name], exist_ok=True)  # or else NLTK downloads to the home folder
        env["PYTHONPATH"] = ":".join(filter(None, [str(self.scratch / "library"), env.get("PYTHONPATH")]))
        return _QUIET | env | ({} if online or has_own_cache else _OFFLINE)

    def bring_harness(self) -> None:
        if self._has_harness:
            return
        run, kept = self.run, task_inputs.inputs_folder(self.run)
        folders = [str(kept), *wheels.tool_folders(run), str(self.scratch)]
        wanted = {pin: sha256 for pin, sha256 in WHEELS.items() if not _is_installed(pin)}
        if missing := [pin for pin, sha256 in wanted.items() if not wheels.find(folders, pin, sha256)]:
            wheels.download(str(self.scratch), missing, PIP_S, retries=2)
        for pin, sha256 in wanted.items():
            wheel = wheels.find(folders, pin, sha256)
            if not wheel:
                place = run.artifacts.locate(str(kept))
                raise ProgramError(f"pip could not fetch {' '.join(missing)}; copy their wheels to {place}/")
            if Path(wheel).parent != kept:
                _store(Path(wheel), kept)
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(self.scratch / "library")
        if not _is_installed("lxml"):  # which is compiled. sacrebleu imports it for data that lm-eval never reads
            (self.scratch / "library/lxml").mkdir(parents=True, exist_ok=True)
            (self.scratch / "library/lxml/etree.py").touch()
        self._has_harness = True

    def restore(self) -> Fetched | None:
        """Unpacks the data that has been fetched."""
        folder = task_inputs.tasks_folder(self.run)
        with suppress(OSError, tarfile.TarError), tarfile.open(folder / CACHE_FILE) as archive:
            archive.extractall(self.scratch, filter="data")
            return task_inputs.fetched(self.run)
        return None

    def fetch(self, release: str) -> list[Progress]:
        """Fetches every task's data, and stores it with their examples. Returns the failures."""
        run, out = self.run, Path(tempfile.mkdtemp(dir=self.scratch))
        folder = task_inputs.tasks_folder(run)
        if not os.path.isdir(run.evaluation.task_folder or "/"):
            absent = f"training.evaluation.taskFolder={run.evaluation.task_folder} is no folder"
            return [Progress(task=run.evaluation.tasks[0], failure=absent, unknown=True)]
        say(f"fetching lm-eval {VERSION} and the data of {', '.join(run.evaluation.tasks)}")
        job = Job(tasks=run.evaluation.tasks, task_folder=run.evaluation.task_folder, out=str(out))
        failed = [each for each in self.harness(job, online=True, deadline=time.monotonic() + FETCH_S) if each.failure]
        if any(each.unknown for each in failed) and not has_checkpoint(Path(run.checkpoint.folder)):
            return failed
        (self.scratch / "cache").mkdir(exist_ok=True)
        with tarfile.open(out / CACHE_FILE, "w") as archive:
            archive.add(self.scratch / "cache", "cache")
        (out / EXAMPLES_FILE).write_bytes(b"".join(file.read_bytes() for file in sorted(out.glob("*.jsonl"))))
        for name in (CACHE_FILE, EXAMPLES_FILE):
            _store(out / name, folder)
        failures, own = {each.task: each.failure for each in failed}, tuple(each.task for each in failed if each.own)
        write_whole(folder / FETCHED_FILE, jsonform.dump(Fetched(release=release, failures=failures, broken=own)))
        shutil.rmtree(out)
        return failed


def _is_installed(pin: str) -> bool:
    """Any release of the others will do. An lm-eval that was installed over NVIDIA's fork has files of both."""
    name = pin.partition("==")[0]
    if name == "lm_eval":
        return _release_of(name) == VERSION and not _release_of("nvidia_lm_eval")
    return bool(_release_of(name))


def _release_of(name: str) -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return ""


def _store(file: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / file.name, f".{os.urandom(4).hex()}.part") as temporary:
        shutil.copyfile(file, temporary)


def fetch_before_training(pod: Pod) -> int:
    """One pod of the data stage does it, and the others wait. Only a wrong name stops a run, and only a new one."""
    run, failed = pod.run, []
    is_new = not has_checkpoint(Path(run.checkpoint.folder))

    def is_done() -> bool:
        found = task_inputs.fetched(run)
        return bool(found and (not found.failures or found.release == pod.jobset_uid))

    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(exit_codes.INTERRUPTED))
    try:
        claim = Claim(task_inputs.tasks_folder(run).with_suffix(".claim"), f"{run.name} {pod.index}")
        if claim.take(unless=is_done):
            try:
                with tempfile.TemporaryDirectory(dir=pod.scratch) as scratch:
                    failed = Programs(run, os.environ, Path(scratch), claim).fetch(pod.jobset_uid)
            finally:
                claim.release()
    except Exception as error:
        say(f"warning: the benchmarks' data was not fetched ({error!r:.300}); the evaluation will try again")
    finally:
        signal.signal(signal.SIGTERM, previous)
    if is_new and (wrong := [each.failure for each in failed if each.unknown]):
        return exit_codes.refuse(f"{'. '.join(wrong)}. Correct training.evaluation.tasks or .taskFolder")
    for each in failed:
        say(f"warning: {each.task} could not be loaded, and the evaluation will try again: {each.failure}")
    return 0
