"""NeMo gives the validation loss only to its loggers. This prints it as Megatron does, for the watchdog and reports."""

from typing import Any

from lightning.pytorch.callbacks import Callback


class Validating(Callback):  # type: ignore[misc]
    def on_validation_end(self, trainer: Any, _module: Any) -> None:
        loss = trainer.callback_metrics.get("val_loss")  # on every rank, as reading it may reduce it
        if loss is not None and trainer.is_global_zero and not trainer.sanity_checking:
            print(
                f" validation loss at iteration {trainer.global_step} | lm loss value: {float(loss):.6E} |", flush=True
            )
