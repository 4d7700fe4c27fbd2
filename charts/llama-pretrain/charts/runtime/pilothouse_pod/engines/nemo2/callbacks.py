"""Our callbacks for saving and validation. They print Megatron's lines, which the watchdog and reports read.

NeMo's own PreemptionCallback handles SIGTERM on rank 0 only, and NeMo gives the validation loss only to its loggers.
"""

import os
import signal
from typing import Any

import torch
from lightning.pytorch.callbacks import Callback
from megatron.core.dist_checkpointing.strategies import filesystem_async


class Saving(Callback):  # type: ignore[misc]
    """Saves at every interval, at the last step, and after any rank gets SIGTERM."""

    def __init__(self, interval: int) -> None:
        self._interval, self._stopping = interval, False
        # torchrun signals a rank's whole process group, and the save needs our helpers alive. Forked ones (loaders,
        # writers) leave the group. Megatron's queue server is spawned, so it is started now, with the signal ignored.
        os.register_at_fork(after_in_child=os.setpgrp)
        previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        filesystem_async._get_write_results_queue()
        signal.signal(signal.SIGTERM, previous)

    def on_train_start(self, trainer: Any, _module: Any) -> None:
        signal.signal(signal.SIGTERM, self._stop)
        if trainer.ckpt_path:
            _log_checkpoint(trainer, f"successfully loaded checkpoint from {trainer.ckpt_path} at")

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        stopping = torch.tensor(int(self._stopping), device=trainer.strategy.root_device)
        torch.distributed.all_reduce(stopping)
        if stopping.item():
            trainer.should_stop = True
        if trainer.should_stop or trainer.global_step % self._interval == 0 or trainer.global_step == trainer.max_steps:
            saver = trainer.checkpoint_callback
            _log_checkpoint(trainer, "saving checkpoint at")
            saver._save_topk_checkpoint(trainer, saver._monitor_candidates(trainer))
            _log_checkpoint(trainer, "successfully saved checkpoint from")

    def _stop(self, *_: object) -> None:
        self._stopping = True


def _log_checkpoint(trainer: Any, text: str) -> None:
    if trainer.is_global_zero:
        print(f"{text} iteration {trainer.global_step:7d}", flush=True)


class Validating(Callback):  # type: ignore[misc]
    """Prints the validation loss."""

    def on_validation_end(self, trainer: Any, _module: Any) -> None:
        loss = trainer.callback_metrics.get("val_loss")  # on every rank, as reading it may reduce it
        if loss is not None and trainer.is_global_zero and not trainer.sanity_checking:
            print(
                f" validation loss at iteration {trainer.global_step} | lm loss value: {float(loss):.6E} |", flush=True
            )
