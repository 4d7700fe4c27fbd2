"""`final_configs.py CASES RESULTS` runs beside Megatron-Bridge, and takes each case to its validated configuration.

A case is a run, which goes through our entry, or a bare command line of NVIDIA's script. Validation asks about the GPU
and Transformer Engine, and is answered as the NeMo image would answer.
"""

import contextlib
import gc
import io
import json
import logging
import os
import pickle
import runpy
import sys
import types
from pathlib import Path

from pilothouse.local.standins.imports import forgive_missing_packages

os.environ |= {"RANK": "0", "NCCL_ALGO": "Ring"}
gc.disable()  # it would add a third to the seconds that importing takes
forgive_missing_packages()

import torch  # noqa: E402
from library_reference import reference  # noqa: E402
from megatron.bridge import AutoBridge  # noqa: E402
from megatron.bridge.training import config as configuration  # noqa: E402
from megatron.bridge.training import nvrx_straggler, pretrain  # noqa: E402
from megatron.bridge.training.utils import checkpoint_utils  # noqa: E402
from megatron.bridge.utils import fusions  # noqa: E402
from megatron.core import utils  # noqa: E402
from megatron.core.models.common.embeddings import rope_utils  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from packaging.version import Version  # noqa: E402

from pilothouse_pod.engines.bridge import entry  # noqa: E402

gc.freeze()
gc.enable()


class Built(Exception):
    pass


def pretend_to_be_the_image():
    torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=10, minor=0, name="NVIDIA B200")
    utils.get_te_version = lambda: Version("2.16.0")
    for module in (rope_utils, moe_utils):
        vars(module).update(
            {name: object() for name, value in vars(module).items() if name[:6] == "fused_" and not value}
        )
    # True where Transformer Engine is installed. The providers already hold this function as their default.
    fusions.can_enable_gradient_accumulation_fusion.__code__ = (lambda: True).__code__
    checkpoint_utils.file_exists = lambda _: True
    configuration.OptimizerConfig.finalize = lambda _: None  # which inspects Transformer Engine's Adam


def flatten(tree, prefix=""):
    for key, value in tree.items():
        yield from flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def stop_before_training(state, **_):
    raise Built(dict(flatten(state.cfg.to_dict())))


def resolve(gpus, run, command, compare):
    os.environ["WORLD_SIZE"] = str(gpus)
    library = {}

    def finalise(config):
        if run and run.mode == "train" and run.config_source == "library" and compare:
            theirs = reference(run, config)
            configuration.runtime_config_update(theirs)
            library.update(flatten(theirs.to_dict()))
        configuration.runtime_config_update(config)

    pretrain.runtime_config_update = finalise
    script = command.argv[0].replace("/bootstrap.py", "/run_script.py")  # the environment is not looked at here
    config, error, output = None, None, io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            if run:
                os.environ[entry._BOOTSTRAPPED] = script
                entry.enter(run, command, run.arguments)
            sys.argv = [script, *command.argv[1:]]
            sys.path.insert(0, os.path.dirname(script))
            runpy.run_path(script, run_name="__main__")
    except Built as built:
        config = built.args[0]
    except (Exception, SystemExit) as raised:
        error = repr(raised)
    said = [line for line in output.getvalue().splitlines() if "pilothouse" in line[:12]]
    return {"config": config, "error": error, "said": said, "library": library}


logging.disable()
pretend_to_be_the_image()
pretrain._pretrain = stop_before_training
source, target = map(Path, sys.argv[1:])
cases = pickle.loads(source.read_bytes())
results = {}
for name, case in cases.items():
    nvrx_straggler.HAVE_NVRX = name == "stragglers"  # its detector needs a GPU, but its settings do not
    results[name] = resolve(*case, compare=name.startswith("train "))
results["classes"] = AutoBridge.list_supported_models()
target.write_text(json.dumps(results, default=lambda value: str(value).partition(" at 0x")[0]))
