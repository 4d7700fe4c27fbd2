"""Saves and restores a trainer. Checkpoints are stored data: later releases must read every earlier format."""

import io
import pickle
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.state_dict_loader import load as load_shards
from torch.distributed.checkpoint.state_dict_saver import save as save_shards

from pilothouse_pod.trainers.smoke.config import Config, ConfigError
from pilothouse_pod.trainers.smoke.folder import TRAIN_STATE, CheckpointFolder
from pilothouse_pod.trainers.smoke.model import is_adapter
from pilothouse_pod.trainers.smoke.trainer import Trainer

FORMAT_VERSION = 1


def save(trainer: Trainer, root: str) -> None:
    config, world, folder = trainer.config, trainer.world, CheckpointFolder(Path(root))
    world.ask_first_rank(lambda: folder.clear(trainer.step))
    save_shards(trainer.weights() | trainer.optimizer_state(), checkpoint_id=folder.path(trainer.step))
    time.sleep(config.save_delay_s)
    # A rank that dies before this point leaves the save uncommitted.
    world.barrier()
    if world.rank == 0:
        state = {"format_version": FORMAT_VERSION, "step": trainer.step, "task": config.task, "shape": config.shape}
        buffer = io.BytesIO()
        torch.save(state, buffer)
        folder.commit(trainer.step, buffer.getvalue())
        folder.prune(trainer.step, config.most_recent_k)
    world.barrier()


def resume(trainer: Trainer, root: str) -> bool:
    state = _latest_state(trainer, root)
    if state is None:
        return False
    if state["task"] != trainer.config.task:
        raise ConfigError(f"{root} holds train.task={state['task']}, not {trainer.config.task}; load another folder")
    _load(trainer.weights() | trainer.optimizer_state(), root, state["step"])
    trainer.step = state["step"]
    return True


def load_base_weights(trainer: Trainer, root: str) -> None:
    state = _latest_state(trainer, root)
    if state is None or state["task"] == "lora":
        raise ConfigError(f"checkpoint.pretrained_checkpoint={root} holds no base model; run the import stage first")
    _load({name: weight for name, weight in trainer.weights().items() if not is_adapter(name)}, root, state["step"])


def _load(tensors: dict[str, Tensor], root: str, step: int) -> None:
    load_shards(tensors, checkpoint_id=CheckpointFolder(Path(root)).path(step))


def _latest_state(trainer: Trainer, root: str) -> dict[str, Any] | None:
    # One rank decides, because the mounts of different pods can cache different trackers.
    return trainer.world.ask_first_rank(lambda: read_state(trainer.config, CheckpointFolder(Path(root))))


def read_state(config: Config, folder: CheckpointFolder) -> dict[str, Any] | None:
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
    return state
