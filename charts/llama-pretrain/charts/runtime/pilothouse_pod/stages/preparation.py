"""Runs the import and data stages. Imported weights and SQuAD's packs are complete once their marker file exists."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.checkpoints import import_versions
from pilothouse_pod.engines.command import OFFLINE, PodFacts
from pilothouse_pod.engines.stage_commands import (
    data_folder,
    output_folder,
    sets_file,
    stage_command,
    stage_files,
    weights_folder,
)
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.listing_digest import folder_digest
from pilothouse_pod.records.log_lines import say, say_skipped
from pilothouse_pod.records.whole_file import write_whole
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run

MARKER = "pilothouse-complete.txt"
INVALID = 2
HEARTBEAT_S = 10.0
MISSED_HEARTBEATS = 18  # three minutes, which outlasts a bucket mount's default metadata cache
_SOURCE_WAS = "The source's files had the digest "  # stored in markers, so it must not change


def run_stage(run: Run, name: str, overrides: Sequence[str], facts: PodFacts) -> int:
    if name == "data" and run.data.own:  # data/stage.py keeps track of what it has finished
        env = _online(run, os.environ) if run.data.hub else dict(os.environ)
        return run_program(name, [sys.executable, *stage_command(run, name, overrides, facts).argv], env)
    if name == "data" and run.validation.sets:  # the same program then prepares only those
        code = run_program(name, [sys.executable, f"{facts.runtime}/data/stage.py"], dict(os.environ))
        if code or run.task == "pretrain":
            return code
    output = Path(output_folder(run, name, facts))
    try:
        if name == "import" and import_versions.applies(run):
            return _import_version(run, overrides, facts)
        return _produce_once(run, name, overrides, facts)
    except OSError as error:
        if error.errno not in exit_codes.LASTING_ERRNOS:
            say(f"stage {name} failed: {error}")
            return exit_codes.FAULT
        say(f"invalid configuration: stage {name} cannot write {output} ({error}); check training.finetune.folder")
        return INVALID


def _import_version(run: Run, overrides: Sequence[str], facts: PodFacts) -> int:
    first, source, begun = weights_folder(run), _source_now(run), import_versions.begun_on(run)
    if begun is not None:
        if _source_of(first + begun) not in ("", source):
            say(f"warning: {run.finetune.source} has changed, and the run keeps the weights that it began on")
        return _produce_once(run, "import", overrides, replace(facts, base=first + begun))
    version = f"-{source}" if Path(first, MARKER).is_file() and _source_of(first) != source else ""
    if not source:  # its folder is gone, or the Hub was not asked
        version = import_versions.newest(run)
    code = _produce_once(run, "import", overrides, replace(facts, base=first + version))
    if not code and version != import_versions.newest(run):
        write_whole(import_versions.newest_file(run), version.encode())
    return code


def _source_now(run: Run) -> str:
    """A digest of a folder's files, or the commit at which the pod has just fetched a repository's config."""
    source, env = run.finetune.source, os.environ
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
    commit = Path(env.get("HF_HUB_CACHE") or Path(home, "hub"), f"models--{source.replace('/', '--')}/refs/main")
    return commit.read_text()[:12] if commit.is_file() else folder_digest(source)


def _source_of(output: str) -> str:
    """The digest of the files that were imported there. Empty if it is not known."""
    marker = Path(output, MARKER)
    return marker.read_text(errors="replace").partition(_SOURCE_WAS)[2].strip() if marker.is_file() else ""


def _produce_once(run: Run, name: str, overrides: Sequence[str], facts: PodFacts) -> int:
    output = Path(output_folder(run, name, facts))
    claim = Claim(output.with_name(output.name + ".claim"), f"{run.namespace}/{run.name} {run.artifacts.folder}")
    if not claim.take(unless=(output / MARKER).is_file):
        say_skipped(name, output)
        return 0
    try:
        return _produce(run, name, output, stage_command(run, name, overrides, facts).argv, claim)
    finally:
        claim.release()


def missing_input(run: Run) -> str:
    """The problem, if a stage is turned off and its output is missing. Training is offline and cannot fetch it."""
    if not run.finetune.folder or not engine_of(run).built_in or run.dry_run:
        return ""
    planned, weights = {stage.name for stage in run.stages}, weights_folder(run) + import_versions.version_of(run)
    if weights and not (run.checkpoint.pretrained or "import" in planned or Path(weights, MARKER).is_file()):
        return f"{weights} holds no imported model; unset training.finetune.prepared"
    if run.checkpoint.pretrained and not os.path.isdir(run.checkpoint.pretrained):
        return (
            f"training.checkpoint.pretrained={run.checkpoint.pretrained} is not a folder; fix it, or unset it to import"
        )
    if run.validation.sets and "data" not in planned and not os.path.isfile(sets_file(run)):
        return "training.validation.sets are not prepared; unset training.finetune.prepared and .prepareData"
    squad = run.task != "pretrain" and not run.data.chat
    if squad and "data" not in planned and not Path(data_folder(run), MARKER).is_file():
        return f"{data_folder(run)} holds no prepared data; leave training.finetune.prepareData on"
    return ""


def _produce(run: Run, name: str, output: Path, argv: Sequence[str], claim: "Claim") -> int:
    if output.exists():
        say(f"stage {name} starts over: {output} was left half-written")
        shutil.rmtree(output)
    # A model's download would overflow the node's disk. Beside the output it also survives for the next attempt.
    download = output.with_name(output.name + ".download")
    env = dict(os.environ)
    if name == "import" and not {"HF_HOME", "HF_HUB_CACHE"} & set(run.user_env) and run.platform.name != "local":
        env["HF_HUB_CACHE"] = str(download)
    if name == "import" and stage_files(run, name, PodFacts()).hub_repos:
        env = _online(run, env)
    source = _source_now(run) if name == "import" else ""

    say(f"stage {name} writes {output}")
    if code := run_program(name, [sys.executable, *argv], env, claim.renew):
        return code
    if not output.is_dir() or not any(output.iterdir()):
        say(f"stage {name} failed: its program exited with 0 but wrote nothing to {output}")
        return exit_codes.FAULT
    text = f"Written by stage {name} of {run.name}. Delete this file to have it redone.\n"
    if source:
        text += f"{_SOURCE_WAS}{source}\n"
    (output / MARKER).write_text(text)
    shutil.rmtree(download, ignore_errors=True)
    say(f"stage {name} is complete")
    return 0


def _online(run: Run, env: Mapping[str, str]) -> dict[str, str]:
    """The check that fetched the small files of a repository has turned the network off."""
    return {key: value for key, value in env.items() if key not in OFFLINE or key in run.user_env}


def run_program(
    stage: str, argv: Sequence[str], env: dict[str, str], heartbeat: Callable[[], None] = lambda: None
) -> int:
    child = subprocess.Popen(argv, env=env)
    previous = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    try:
        while child.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                child.wait(HEARTBEAT_S)
            with suppress(OSError):  # hours of work are not given up for one lost heartbeat
                heartbeat()
    finally:
        signal.signal(signal.SIGTERM, previous)
        child.kill()
    code = child.returncode if child.returncode >= 0 else 128 - child.returncode
    if code:
        say(f"stage {stage} failed with exit code {code}")
    return code


class Claim:
    """Keeps one run from clearing a folder that another is still writing.

    Bucket mounts have no locks. So the holder rewrites a file as a heartbeat, and others take over if that stops.
    """

    def __init__(self, path: Path, owner: str) -> None:
        self._path, self._owner = path, owner

    def take(self, unless: Callable[[], bool]) -> bool:
        """Waits for the claim. False if the work is done by then."""
        seen, missed = None, 0
        while not unless():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError), self._path.open("x") as file:
                file.write(f"{self._owner}\n")
            text = self._read()
            holder = text.partition("\n")[0]
            if holder == self._owner:  # we wrote it, or an earlier attempt did, which JobSet has ended
                if not unless():
                    return True
                self.release()
            elif text == seen and missed >= MISSED_HEARTBEATS:
                say(f"taking over from {holder.strip()}, which has stopped")
                self.renew()
                time.sleep(HEARTBEAT_S)  # of several that take over at once, the last to write wins
            else:
                if seen is None:
                    say(f"waiting for {holder.strip()}, which is writing the same folder")
                missed = missed + 1 if text == seen else 0
                seen = text
                time.sleep(HEARTBEAT_S)
        return False

    def renew(self) -> None:
        self._path.write_text(f"{self._owner}\n{time.time()}\n")

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def _read(self) -> str:
        try:
            return self._path.read_text(errors="replace")
        except FileNotFoundError:
            return ""
