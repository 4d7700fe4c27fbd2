"""What Bridge gets in place of its TensorBoard and W&B loggers. They write to the pod's own disk, and never raise."""

import atexit
import contextlib
import functools
import importlib
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pilothouse_pod.engines.command import EntryOptions
from pilothouse_pod.engines.curves import writing
from pilothouse_pod.engines.curves.wandb_sender import Job, Sender
from pilothouse_pod.records.artifact_format import LOG_SPOOL
from pilothouse_pod.records.credentials import is_credential
from pilothouse_pod.records.curve_points import (
    HEADER,
    SAMPLES,
    SPOOL,
    TENSORBOARD,
    TRAINING,
    Experiment,
    Point,
    folder_of,
)
from pilothouse_pod.records.log_lines import say_in_rank
from pilothouse_pod.records.redaction import MASK, Redactor
from pilothouse_pod.spec.run import Run

LAST_SEND_S, STOP_S = 30, 10  # for W&B, after the last step and before a restart. The next attempt sends what is left
_warned: set[str] = set()


@contextlib.contextmanager
def _only_warning(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if what not in _warned:
            _warned.add(what)
            say_in_rank(f"warning: {what}: {error!r:.300}")


def replace_loggers(config: Any, run: Run, entry: EntryOptions, overrides: Sequence[str]) -> None:
    if config.logger.tensorboard_dir == f"{entry.output}/{TENSORBOARD}":  # and not a folder of the user's own
        _replace("tensorboard_logger", lambda state: _tensorboard(state, entry))
    if config.logger.wandb_project:
        from megatron.bridge.training.utils import wandb_utils

        _replace("wandb_logger", lambda state: _wandb(state, run, entry, overrides))
        wandb_utils.on_save_checkpoint_success = functools.partial(_add_checkpoint, run)
        # It would wait for W&B, and may name another run's artifact, as all are called after their folder's last name.
        wandb_utils.on_load_checkpoint_success = lambda *_, **__: None


def take_over_wandb_log(log: Callable[[str, Any], None]) -> None:
    """No rank has a W&B run of its own, so a plugin's `wandb.log` would raise. Its own `wandb.init` undoes this."""

    def log_each(data: Mapping[str, Any], *_: Any, **__: Any) -> None:
        for name, value in data.items():
            with _only_warning("only numbers are logged to W&B"):
                log(name, value)

    with contextlib.suppress(ImportError):
        vars(importlib.import_module("wandb"))["log"] = log_each


def _add_checkpoint(run: Run, path: str, _folder: str, step: int, wandb_writer: "_Wandb | None") -> None:
    if wandb_writer:
        path, saves = os.path.abspath(path), run.checkpoint
        with _only_warning("W&B's artifacts are incomplete"):
            wandb_writer.sender.add_checkpoint(step, path, path.replace(saves.folder, saves.url or saves.folder, 1))


def _replace(name: str, make: Callable[[Any], Any]) -> None:
    """As in Bridge, only the last rank has a logger."""
    from megatron.bridge.training.state import GlobalState

    is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    made: list[Any] = [] if is_last else [None]

    def get(state: Any) -> Any:
        if not made:
            made.append(None)
            with _only_warning(f"this attempt has no {name}"):
                made[0] = make(state)
        return made[0]

    setattr(GlobalState, name, property(get))


def _tensorboard(state: Any, entry: EntryOptions) -> Any:
    """Bridge first asks for it once the checkpoint is loaded."""
    from torch.utils.tensorboard.writer import FileWriter, SummaryWriter

    folder = Path(entry.output).with_name(SPOOL) / entry.experiment.events
    file_writer: Any = FileWriter.__new__(FileWriter)
    file_writer.event_writer = _Events(folder, entry.experiment, state.train_state)

    class Writer(SummaryWriter):
        all_writers: Any

        def _get_file_writer(self) -> Any:
            self.all_writers = self.all_writers or {}  # add_scalars keeps others there
            return file_writer

    return Writer(str(folder))


def _wandb(state: Any, run: Run, entry: EntryOptions, overrides: Sequence[str]) -> "_Wandb":
    experiment, logger, scratch = entry.experiment, state.cfg.logger, Path(entry.output).parent
    names = {"project": logger.wandb_project, "entity": logger.wandb_entity, "name": logger.wandb_exp_name}
    settings = json.loads(json.dumps(state.cfg.to_dict(), default=str), object_hook=_without_credentials)
    root = folder_of(run, experiment)
    job = Job(
        init={**names, "id": experiment.id, "config": Redactor(os.environ, overrides, run.secret_env).tree(settings)},
        stored=root and str(root / experiment.points),
        live=str(scratch / SPOOL / experiment.points),
        log=str(scratch / LOG_SPOOL),
        offline_folder=logger.wandb_save_dir or entry.output,
        began_at=time.time(),
    )
    return _Wandb(state, experiment.step_offset, Path(job.live), Sender(job, scratch / "wandb-sender"))


def _without_credentials(section: dict[str, Any]) -> dict[str, Any]:
    return {key: MASK if isinstance(text, str) and is_credential(key, text) else text for key, text in section.items()}


class _Events:
    """At a restart TensorBoard forgets all of a folder from some step on, so series that count samples lie apart."""

    def __init__(self, folder: Path, experiment: Experiment, loaded: Any) -> None:
        self._folder, self._step_offset = folder, experiment.step_offset
        self._by_step = writing.event_files(folder)
        self._by_step.write(writing.restart_record(self._step_offset + loaded.step + 1))
        self._by_sample = writing.event_files(folder / "-".join(filter(None, [SAMPLES, experiment.phase])))
        self._by_sample.write(writing.restart_record(loaded.consumed_train_samples + 1))

    def get_logdir(self) -> str:
        return str(self._folder)

    def add_event(self, event: Any) -> None:
        counts_samples = any(value.tag.endswith(" vs samples") for value in event.summary.value)
        event.step += 0 if counts_samples else self._step_offset
        with _only_warning("TensorBoard's events are incomplete"):
            (self._by_sample if counts_samples else self._by_step).write(writing.event_record(event))


class _Wandb:
    """The part of the module `wandb` that Bridge and Megatron Core use."""

    def __init__(self, state: Any, step_offset: int, folder: Path, sender: Sender) -> None:
        self._state, self._step_offset, self.sender = state, step_offset, sender
        self._files = writing.Segments(folder, f"{TRAINING}-{{}}.jsonl", HEADER)
        atexit.register(sender.stop, STOP_S, failed=True)

    def log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        values = {}
        for name, value in data.items():
            with _only_warning("only numbers are logged to W&B"):
                values[name] = float(value)
        if values:
            self._write(step, values)

    def finish(self) -> None:
        self._write(None, {})
        is_done = self._state.train_state.step >= self._state.cfg.train.train_iters
        if not self.sender.stop(LAST_SEND_S if is_done else STOP_S) and is_done:
            say_in_rank("warning: W&B may lack the last steps; they are kept in curves/")

    def _write(self, step: int | None, values: dict[str, float]) -> None:
        own_step = self._state.train_state.step if step is None else step
        with _only_warning("W&B's curves are incomplete"):
            self._files.write(Point(time.time(), self._step_offset + int(own_step), values).line())
