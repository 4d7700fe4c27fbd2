"""The stages before a fine-tune, each one plain process: `stages.py import|data OUT_DIR [key=value ...]`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from pilothouse_pod.trainers.smoke.config import Config, ConfigError, parse
from pilothouse_pod.trainers.smoke.data import open_dataset, write_packed
from pilothouse_pod.trainers.smoke.logs import refuse, say

# Lets a stage take the same overrides as the fine-tune that follows.
_ALONE = (
    "train.task=pretrain",
    "dataset.root=null",
    "model.tensor_model_parallel_size=1",
    "model.pipeline_model_parallel_size=1",
)


def _import(config: Config, out_dir: str) -> str:
    """Stands in for converting a published model. It prints no iteration lines, which would pass for the run's own."""
    from pilothouse_pod.trainers.smoke import checkpoints
    from pilothouse_pod.trainers.smoke.trainer import Trainer
    from pilothouse_pod.trainers.smoke.world import join

    trainer = Trainer(config, join(config, alone=True), open_dataset(config))
    losses = [trainer.train_step().loss for _ in range(config.train_iters)]
    checkpoints.save(trainer, out_dir)
    return f"pre-trained a base model for {trainer.step} steps (loss {losses[0]:.3f} to {losses[-1]:.3f})"


def main(argv: Sequence[str]) -> int:
    try:
        if len(argv) < 2 or argv[0] not in ("import", "data"):
            raise ConfigError(f"{' '.join(argv)!r} names no stage and folder; use import|data OUT_DIR [key=value ...]")
        stage, out_dir, *overrides = argv
        config = parse([*overrides, *_ALONE])
        summary = _import(config, out_dir) if stage == "import" else write_packed(config, Path(out_dir))
    except ConfigError as error:
        return refuse(error)
    say(f"{summary} in {out_dir}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
