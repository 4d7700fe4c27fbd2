"""Builds recipes with the real nemo_toolkit, in its own environment: `nemo_build.py CASES.json RESULTS.json`.

A case holds our entry file's arguments, and may name a Slurm script of NVIDIA's and a row of its table.
"""

import dataclasses
import inspect
import json
import os
import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import nemo_without_gpu  # noqa: F401

# isort: split
import fiddle
import nemo_run
from scripts.performance import executors, helpers, utils

from pilothouse_pod.engines.nemo2 import train
from pilothouse_pod.records.exit_codes import ConfigError


def flatten(node, key=""):
    """Every argument by its path, defaults included. Callbacks go by class, as their order does not matter here."""
    if isinstance(node, fiddle.Buildable):
        target = fiddle.get_callable(node)
        defaults = {
            name: parameter.default
            for name, parameter in inspect.signature(target).parameters.items()
            if parameter.default is not parameter.empty and "factory" not in repr(parameter.default)
        }
        fields = defaults | fiddle.ordered_arguments(node)
        if target.__name__ == "FLOPsMeasurementCallback":
            fields = {"model_name": fields["model_name"]}
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        target, fields = type(node), vars(node)
    elif key == "trainer.callbacks":
        return {k: v for item in node for k, v in flatten(item, f"{key}.{fiddle.get_callable(item).__name__}").items()}
    else:
        return {key: json.loads(json.dumps(node, default=lambda value: getattr(value, "__name__", None) or str(value)))}
    flat = {key: target.__name__}
    for name, value in fields.items():
        flat |= flatten(value, f"{key}.{name}".lstrip("."))
    return flat


def nvidia(script, flags, row):
    """Runs the script up to the moment when it would submit, and returns its recipe and environment."""
    gpu = flags[flags.index("--gpu") + 1]
    # finetune_llama4_e128.py imports these from the wrong module, and leaves out the executor's first argument.
    moved = {name: getattr(helpers, name) for name in dir(helpers) if name.startswith(("set_", "get_user", "args_"))}
    with (
        mock.patch.multiple(utils, create=True, slurm_executor=partial(executors.slurm_executor, gpu), **moved),
        mock.patch.object(utils, "import_ckpt_experiment", return_value=[None]),
        mock.patch.object(utils, "prepare_squad_dataset_experiment", return_value=[None]),
        mock.patch.object(helpers, "get_csv_configs", return_value=row),
        mock.patch.object(nemo_run, "Experiment") as experiment,
        mock.patch.object(sys, "argv", [script, "-a", "a", "-p", "p", "-hf", "none", "--dryrun", *flags]),
    ):
        runpy.run_module(f"scripts.performance.llm.{script}", run_name="__main__")
    added = experiment.return_value.__enter__.return_value.add.call_args
    recipe, executor = added.args[0], added.kwargs["executor"]
    for plugin in added.kwargs["plugins"]:
        plugin.setup(recipe, executor)
    return {"config": flatten(recipe), "env": executor.env_vars}


def construct(recipe):
    """Runs the checks of NeMo's and Megatron's own constructors, with the layout copied over as training would."""
    strategy = fiddle.build(recipe.trainer.strategy)
    fiddle.build([recipe.trainer.plugins, recipe.log.ckpt, recipe.resume])
    if not getattr(recipe.optim.config, "use_precision_aware_optimizer", False):  # which needs Transformer Engine
        fiddle.build(recipe.optim)
    for callback in recipe.trainer.callbacks:
        # One would fetch a tokenizer, and the other calls CUDA.
        if fiddle.get_callable(callback).__name__ not in ("FLOPsMeasurementCallback", "MemoryProfileCallback"):
            fiddle.build(callback)
    config = fiddle.deepcopy_with(recipe.model.config)
    known = inspect.signature(fiddle.get_callable(config)).parameters
    for name, value in vars(strategy.parallelism).items():
        if name in known:
            setattr(config, name, value)
    config.pipeline_dtype = strategy.pipeline_dtype or recipe.trainer.plugins.pipeline_dtype
    config.moe_permute_fusion = config.apply_rope_fusion = False  # their checks look for Transformer Engine
    fiddle.build(config)


def build(case):
    try:
        recipe = train.build_recipe(train.read_arguments(case["arguments"]))
    except ConfigError as error:
        return {"refused": str(error)}
    result = {"config": flatten(recipe)}
    for name, step in (("constructed", partial(construct, recipe)), ("nvidia", lambda: nvidia(*case["nvidia"]))):
        try:
            result[name] = step() if name in case else None
        except Exception as error:
            result[f"{name}_error"] = repr(error)
    return result


if __name__ == "__main__":
    os.environ["NEMORUN_HOME"] = os.getcwd()
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: build(case) for name, case in cases.items()}))
