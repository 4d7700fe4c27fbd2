"""The export stage: which checkpoint it reads, and how its folder comes to be whole or absent."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from pilothouse_pod.checkpoints import beginning, megatron, resume
from pilothouse_pod.engines.command import Site
from pilothouse_pod.engines.stage_commands import export_draft, stage_command, tokenizer, weights_folder
from pilothouse_pod.formats import exit_codes
from pilothouse_pod.formats.checkpoint_files import METADATA
from pilothouse_pod.formats.run import Run
from pilothouse_pod.formats.stage_lines import say, say_made, say_skipped
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.node.stages import run_program

RECORD = "pilothouse-export.json"
_CONFIGS = ("config.json", "adapter_config.json")  # without which nothing loads the folder


class _Refused(Exception):
    pass


def wait_for_training(pod: Pod) -> None:
    """Before the supervisor starts, so that the artifacts show this stage only once it has work."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(exit_codes.INTERRUPTED))
    say(f"stage export waits for the checkpoint of step {pod.run.steps}")
    shelf = beginning.shelf_of(pod.run)
    while True:
        with contextlib.suppress(OSError, ValueError):  # which are training's to report
            if beginning.finished_step(shelf, shelf.ledger().seen_by(pod.jobset_uid), pod.run):
                return
        time.sleep(pod.run.artifacts.publish_every_s)


def run_export(run: Run, overrides: Sequence[str], site: Site) -> int:
    folder, draft = Path(run.export.folder), Path(export_draft(run))
    try:
        step, checkpoint, digest = _choose(run)
        record = {"run": run.name, "step": step, "checkpoint": digest, "merged": run.export.merge}
        before = _record_in(folder)
    except _Refused as error:
        return exit_codes.refuse(str(error))
    if _is_whole(folder) and before and before | {"run": run.name} == record:
        say_skipped("export", folder)
        return 0

    say(f"stage export writes {folder} from {checkpoint}")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    programs = [stage_command(run, "export", overrides, dataclasses.replace(site, exported=str(checkpoint))).argv]
    if source := run.data.tokenizer or (tokenizer(run) if run.task != "pretrain" else ""):
        code = ["--code"] * run.trust_remote_code
        programs.insert(0, ("-m", "pilothouse_pod.trainers.hf_folder", source, str(draft), *code))
    else:
        say("warning: the export has no tokenizer, as training.data.tokenizer names none")
    for argv in programs:
        if status := run_program("export", [sys.executable, *argv], dict(os.environ)):
            return status
    if not _is_whole(draft):
        say(f"stage export failed: its program ended well but wrote no model to {draft}")
        return exit_codes.FAULT
    (draft / RECORD).write_text(json.dumps(record, indent=1) + "\n")
    size = sum(path.stat().st_size for path in draft.iterdir())
    for path in draft.glob("*.safetensors"):  # which the library makes private, and a server runs as another user
        with contextlib.suppress(OSError):
            shutil.copymode(draft / RECORD, path)
    if before and _is_whole(folder):
        names = (f"{folder}-step-{before.get('step')}{'~' * n}" for n in range(1000))
        _move(folder, aside := Path(next(name for name in names if not os.path.exists(name))))
        say(f"the earlier export is now {aside}")
    shutil.rmtree(folder, ignore_errors=True)
    _move(draft, folder)
    kind = "an adapter" if (folder / _CONFIGS[1]).exists() else "a model"
    say_made(f"{kind} of step {step}, {size / 1e9:.3g} GB, in {run.artifacts.locate(str(folder))}")
    return 0


def _choose(run: Run) -> tuple[int, Path, str]:
    """The step, its folder, and what tells it from another save of that step."""
    shelf, step = beginning.shelf_of(run), run.export.step
    if step == 0:
        if run.task == "lora" or not os.path.isdir(weights := weights_folder(run)):
            raise _Refused("step 0 is the imported weights of SFT or continued pre-training; choose a later step")
        return 0, megatron.newest(Path(weights)), weights
    if step and (reason := resume.no_such_step(shelf, step, foreign=True)):
        raise _Refused(reason)
    found = [each for each in shelf.stored() if each.step == step or not step]
    if not (chosen := next((each for each in reversed(found) if step or each.sound), None)):
        raise _Refused(f"{shelf.folder} holds no complete checkpoint to export; wait for the run's first save")
    index = chosen.path / chosen.convention.inner / METADATA
    return chosen.step, chosen.path, f"{chosen.digest()[:16]}-{index.stat().st_mtime_ns}"


def _record_in(folder: Path) -> dict[str, object] | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return dict(json.loads((folder / RECORD).read_bytes()))
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise _Refused(f"{folder} holds files that no export wrote; choose another training.export.folder")
    return None


def _is_whole(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIGS) and any(folder.glob("*.safetensors"))


def _move(source: Path, target: Path) -> None:
    with contextlib.suppress(OSError):
        source.rename(target)
        return
    # A bucket without a hierarchical namespace cannot rename a folder. Meanwhile neither one loads, and both are ours.
    target.mkdir(exist_ok=True)
    shutil.copyfile(source / RECORD, target / RECORD)
    configs = [name for name in _CONFIGS if (source / name).exists()]
    for name in configs:
        (source / name).rename(target / f"{name}.part")
    for path in list(source.iterdir()):
        if path.name != RECORD:
            path.rename(target / path.name)
    for name in configs:
        (target / f"{name}.part").rename(target / name)
    shutil.rmtree(source, ignore_errors=True)
