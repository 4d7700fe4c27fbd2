"""Saves and restores a trainer. Checkpoints are stored data: later releases must read every earlier format."""

import io
import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load as load_shards
from torch.distributed.checkpoint.state_dict_saver import async_save
from torch.distributed.checkpoint.state_dict_saver import save as save_shards

from pilothouse_pod.engines.smoke.config import Config
from pilothouse_pod.engines.smoke.folder import TRAIN_STATE, CheckpointFolder
from pilothouse_pod.engines.smoke.model import is_adapter
from pilothouse_pod.engines.smoke.trainer import Trainer
from pilothouse_pod.records.exit_codes import ConfigError

FORMAT_VERSION = 1


def save(trainer: Trainer, root: str, *, optimizer: bool = True) -> None:
    folder = _cleared(trainer, root)
    state = trainer.weights() | (trainer.optimizer_state() if optimizer else {})
    save_shards(state, checkpoint_id=folder.path(trainer.step))
    _commit(trainer, folder, trainer.step, trainer.world.barrier)


class BackgroundSaves:
    """Saves in a thread, one at a time. Training waits only while the state is copied."""

    def __init__(self, trainer: Trainer, root: str) -> None:
        self._trainer, self._root = trainer, root
        # Collectives of two threads must not share a group.
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(minutes=trainer.config.timeout_minutes))
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def begin(self, on_copied: Callable[[], None], on_final: Callable[[], None]) -> None:
        self.check(wait=True)
        trainer, step = self._trainer, self._trainer.step
        folder = _cleared(trainer, self._root)
        state: Any = trainer.weights() | trainer.optimizer_state()
        written: Any = async_save(state, checkpoint_id=folder.path(step), process_group=self._group)
        on_copied()

        def finish() -> None:
            written.result()
            _commit(trainer, folder, step, lambda: dist.barrier(self._group))
            on_final()

        self._pending = self._thread.submit(finish)

    def check(self, *, wait: bool = False) -> None:
        """Raises what the save raised."""
        if self._pending and (wait or self._pending.done()):
            self._pending.result()


def _cleared(trainer: Trainer, root: str) -> CheckpointFolder:
    folder = CheckpointFolder(Path(root))
    trainer.world.run_on_first_rank(lambda: folder.clear(trainer.step))
    return folder


def _commit(trainer: Trainer, folder: CheckpointFolder, step: int, barrier: Callable[[], object]) -> None:
    config = trainer.config
    time.sleep(config.save_delay_s)
    # A rank that dies before this point leaves the save uncommitted.
    barrier()
    if trainer.world.rank == 0:
        buffer = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, "step": step, "task": config.task, "shape": config.shape}, buffer)
        folder.commit(step, buffer.getvalue())
        folder.prune(step, config.most_recent_k)
    barrier()


def resume(trainer: Trainer, root: str) -> bool:
    state = _latest_state(trainer, root)
    if state is None:
        if root != trainer.config.save:
            raise ConfigError(f"checkpoint.load={root} holds no checkpoint; name another, or unset it")
        return False
    if state["task"] != trainer.config.task:
        raise ConfigError(f"{root} holds train.task={state['task']}, not {trainer.config.task}; load another folder")
    load_shards(trainer.weights() | trainer.optimizer_state(), checkpoint_id=state["path"])
    trainer.step = state["step"]
    return True


def load_base_weights(trainer: Trainer, root: str) -> None:
    state = _latest_state(trainer, root)
    if state is None or state["task"] == "lora":
        raise ConfigError(f"checkpoint.pretrained_checkpoint={root} holds no base model; run the import stage first")
    weights = {name: weight for name, weight in trainer.weights().items() if not is_adapter(name)}
    load_shards(weights, checkpoint_id=state["path"])


def read_weights(config: Config, path: str) -> dict[str, torch.Tensor]:
    """The unsharded weights, with any adapter, whatever layout wrote them."""
    read_state(config, CheckpointFolder(Path(path)))
    stored: Any = FileSystemReader(path).read_metadata().state_dict_metadata
    weights = {name: torch.empty(each.size) for name, each in stored.items() if name.startswith("model.")}
    load_shards(weights, checkpoint_id=path, no_dist=True)
    return weights


def _latest_state(trainer: Trainer, root: str) -> dict[str, Any] | None:
    # One rank decides, because the mounts of different pods can cache different trackers.
    return trainer.world.run_on_first_rank(lambda: read_state(trainer.config, CheckpointFolder(Path(root))))


def read_state(config: Config, folder: CheckpointFolder) -> dict[str, Any] | None:
    """The training state and path of the folder's newest checkpoint, or of the folder itself if it is one."""
    path = folder.root
    if not (path / TRAIN_STATE).exists():
        step = folder.latest()
        if step is None:
            return None
        path = folder.path(step)
    try:
        state: dict[str, Any] = torch.load(path / TRAIN_STATE, weights_only=True)
        version = state["format_version"]
    except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError):
        raise ConfigError(f"{path / TRAIN_STATE} is damaged or from another trainer; use another folder") from None
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}; upgrade Pilothouse"
        )
    for key, size in state["shape"].items():
        if size != config.shape[key]:
            raise ConfigError(f"{path} holds {key}={size}, not {config.shape[key]}; match it or use another folder")
    return state | {"path": path}
