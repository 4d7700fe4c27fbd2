"""The stages around training, one process each: `stages.py import|data|export OUT_DIR [FLAGS] [key=value ...]`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from pilothouse_pod.engines.smoke.config import Config, parse
from pilothouse_pod.engines.smoke.data import open_dataset, write_packed
from pilothouse_pod.engines.smoke.logs import print_line, refuse
from pilothouse_pod.records.exit_codes import ConfigError

# Lets a stage take the same overrides as the fine-tune that follows.
_ALONE = (
    "train.task=pretrain",
    "dataset.root=null",
    "model.tensor_model_parallel_size=1",
    "model.pipeline_model_parallel_size=1",
)


def _import(config: Config, out_dir: str, source: str) -> str:
    """With no source it makes a base model. It prints no iteration lines, which would pass for the run's own."""
    from pilothouse_pod.engines.smoke import checkpoints, hf_model
    from pilothouse_pod.engines.smoke.parallel import join
    from pilothouse_pod.engines.smoke.trainer import Trainer

    trainer = Trainer(config, join(config, alone=True), open_dataset(config))
    if source:
        hf_model.load(config, source, trainer.weights())
        checkpoints.save(trainer, out_dir, optimizer=False)
        return f"imported {sum(weight.numel() for weight in trainer.weights().values()):,} parameters of {source}"
    losses = [trainer.train_step().loss for _ in range(config.train_iters)]
    checkpoints.save(trainer, out_dir)
    return f"pre-trained a base model for {trainer.step} steps (loss {losses[0]:.3f} to {losses[-1]:.3f})"


def _export(config: Config, out_dir: str, flags: dict[str, str]) -> str:
    from pilothouse_pod.engines.smoke import checkpoints, hf_model

    weights = checkpoints.read_weights(config, flags["--checkpoint"])
    if "--adapter" in flags:
        hf_model.write_adapter(config, weights, Path(out_dir), flags.get("--source", ""))
    else:
        hf_model.write_model(config, weights, Path(out_dir))
    return f"converted {len(weights)} tensors"


def main(argv: Sequence[str]) -> int:
    try:
        if len(argv) < 2 or argv[0] not in ("import", "data", "export"):
            raise ConfigError(f"{' '.join(argv)!r} names no stage and folder; use import|data|export OUT_DIR")
        stage, out_dir, *words = argv
        flags = dict(word.partition("=")[::2] for word in words if word.startswith("--"))
        config = parse([*(word for word in words if not word.startswith("--")), *_ALONE])
        if stage == "data":
            summary = write_packed(config, Path(out_dir))
        elif stage == "import":
            summary = _import(config, out_dir, flags.get("--source", ""))
        else:
            summary = _export(config, out_dir, flags)
    except ConfigError as error:
        return refuse(error)
    print_line(f"{summary} in {out_dir}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
