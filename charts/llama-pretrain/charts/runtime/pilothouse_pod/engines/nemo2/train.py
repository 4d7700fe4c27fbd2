"""The script that torchrun starts for each rank, and that a stage runs alone: `train.py FLAGS key=value ...`."""

import argparse
import functools
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pilothouse_pod.checkpoints.store import newest_of_nemo
from pilothouse_pod.engines.curves.wandb_sender import PRIVATE
from pilothouse_pod.engines.megatron_datasets import repair_datasets
from pilothouse_pod.engines.nemo2.trust import remote_code
from pilothouse_pod.engines.nemo2.words import parse
from pilothouse_pod.records.exit_codes import ConfigError, refuse


def read_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--recipe", required=True, help="a module of nemo.collections.llm.recipes")
    parser.add_argument("--task", required=True, choices=("pretrain", "sft", "lora"))
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--stage", default="train", choices=("import", "data", "train"))
    parser.add_argument("--source", help="the Hugging Face model to import")
    parser.add_argument("--resume", action="append", default=[], help="this run's checkpoints, then another run's")
    parser.add_argument("--trace-rank", action="append", default=[], help="a rank that runs the PyTorch profiler")
    parser.add_argument("--seed", type=int, help="of the weights and of dropout")
    parser.add_argument("--separator", type=int, help="the token that ends each document")
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("words", nargs="*")
    return parser.parse_args(argv)


def build_recipe(arguments: argparse.Namespace) -> Any:
    settings = [parse(text) for text in arguments.words]
    if os.environ.get("RANK", "0") not in arguments.trace_rank:  # NeMo's callback would trace every rank
        settings.append(("trainer.callbacks.PytorchProfilerCallback", False))
    checkpoint = next(filter(None, map(newest_of_nemo, arguments.resume)), None)
    if checkpoint:
        settings.append(("resume.resume_from_path", str(checkpoint)))
    elif len(arguments.resume) > 1:
        raise ConfigError(f"training.checkpoint.loadFrom={arguments.resume[1]} holds no finished NeMo checkpoint")
    if not (find_spec("nemo") and find_spec("nemo.collections.llm")):
        raise ConfigError("this image has no NeMo 2 LLM collection; use nvcr.io/nvidia/nemo:25.09 or the bridge engine")

    from pilothouse_pod.engines.nemo2.recipe import apply, stock_recipe

    recipe = stock_recipe(arguments.recipe, arguments.task)
    apply(recipe, settings)
    return recipe


def _run(recipe: Any, arguments: argparse.Namespace) -> None:
    import fiddle
    from fiddle.printing import as_str_flattened

    from pilothouse_pod.engines.nemo2.callbacks import Saving, Validating
    from pilothouse_pod.engines.nemo2.importing import import_weights

    if arguments.stage == "import":
        import_weights(fiddle.build(recipe.model), arguments.source, Path(recipe.resume.restore_config.path))
        return
    if arguments.stage == "data":
        os.makedirs(recipe.data.dataset_root, exist_ok=True)
        fiddle.build(recipe.data).prepare_data()
        return
    arguments.output.mkdir(parents=True, exist_ok=True)
    if os.environ.get("RANK", "0") == "0":
        (arguments.output / "config.txt").write_text(as_str_flattened(recipe, include_types=False) + "\n")
        print(f"nemo2: run {recipe.log.name}; its configuration is in config.txt", flush=True)
    if arguments.dry_run:
        return
    _lengthen_group_timeouts()
    repair_datasets(arguments.separator)
    if arguments.seed is not None:
        _seed(arguments.seed)
    if recipe.log.wandb:
        guard_wandb(arguments.output)
    callbacks = [Validating()]
    if saver := recipe.log.ckpt:
        callbacks.append(Saving(saver.every_n_train_steps))
        saver.every_n_train_steps = 0  # or it would save each of those steps a second time
    train = fiddle.build(recipe)
    # Added after the build, so that checkpoints do not record a class that only our pods can import.
    trainer = train.keywords["trainer"]
    trainer.callbacks.extend(callbacks)
    train()
    if trainer.global_step < trainer.max_steps and trainer.is_global_zero:  # as after trainer.max_time
        print(f"[exiting program at iteration {trainer.global_step}]", flush=True)


def guard_wandb(output: Path) -> None:
    """Keeps secrets from W&B, and an outage there from failing the start."""
    import wandb

    init = functools.partial(wandb.init, settings=PRIVATE)

    def init_or_go_offline(**keywords: Any) -> Any:
        keywords["id"] = os.environ.get("WANDB_RUN_ID") or keywords.get("id")
        try:
            return init(**keywords)
        except Exception as error:
            print(f"[pilothouse] warning: W&B gave {type(error).__name__}, so this attempt logs offline", flush=True)
            wandb.teardown()
            return init(**keywords | {"mode": "offline", "dir": output})

    wandb.init = init_or_go_offline


def _lengthen_group_timeouts() -> None:
    """NeMo 2.5 gives this timeout to the group of all ranks only, and leaves the others at Megatron's 30 minutes."""
    import megatron.core.parallel_state as parallel_state

    if seconds := os.environ.get("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"):
        minutes = max(30, int(seconds) // 60)
        initialize = parallel_state.initialize_model_parallel
        parallel_state.initialize_model_parallel = functools.partial(initialize, distributed_timeout_minutes=minutes)


def _seed(seed: int) -> None:
    """NeMo 2.5 has no setting for it, and seeds every generator with this function's default."""
    from nemo.lightning import _strategy_lib

    _strategy_lib.init_parallel_ranks = functools.partial(_strategy_lib.init_parallel_ranks, seed=seed)


def main(argv: Sequence[str]) -> int:
    arguments = read_arguments(argv)
    try:
        recipe = build_recipe(arguments)
        with remote_code(allowed=arguments.trust_remote_code):
            _run(recipe, arguments)
    except ConfigError as error:
        return refuse(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
