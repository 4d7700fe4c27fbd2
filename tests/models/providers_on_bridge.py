"""`providers_on_bridge.py FOLDER LENGTH` runs beside Megatron-Bridge, on each FOLDER/NAME/config.json.

It writes provider.json there: the settings from which the trainer would build the model, and the FLOPs it counts.
"""

import argparse
import json
import sys
import types
from pathlib import Path

from megatron.bridge.training.utils.flop_utils import num_floating_point_operations

from pilothouse.local.standins.no_transformer_engine import FUSIONS
from pilothouse_pod.engines.bridge import library


def describe(folder, length):
    arguments = argparse.Namespace(
        optimizer_type=None,
        pretrained_checkpoint=None,
        task="pretrain",
        model=str(folder),
        code=None,
        compute_dtype="bf16",
    )
    provider = library._starting_config(arguments).model
    provider.seq_length = length
    vars(provider).update(dict.fromkeys(FUSIONS, False))  # the stand-ins do this for all but Mamba's provider
    provider.finalize()
    flops = num_floating_point_operations(types.SimpleNamespace(model=provider)) / length
    return {**vars(provider), "flops_per_token": flops}


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*/config.json"):
        path.with_name("provider.json").write_text(json.dumps(describe(path.parent, int(sys.argv[2])), default=str))
