"""Opt-in: our command gives the configuration that NVIDIA's bare preset does. docs/testing.md says how to run it."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from pilothouse.rank_preview import preview
from support.presets import PRESETS, rendered_preset

CHECKOUT, PYTHON = os.environ.get("PILOTHOUSE_TEST_BRIDGE_SRC"), os.environ.get("PILOTHOUSE_TEST_BRIDGE_PYTHON")
COMPARED = ("model", "optimizer", "mixed_precision", "comm_overlap", "ddp", "scheduler", "dataset")
PRESET_FLAGS = ("--model_family_name", "--model_recipe_name", "--task", "--gpu", "--compute_dtype", "--config_variant")
OTHER_FLAGS = ("--num_gpus", "--pretrained_checkpoint", "--data", "--dataset_root")


@pytest.mark.timeout(3600)
@pytest.mark.skipif(
    not (CHECKOUT and PYTHON), reason="set PILOTHOUSE_TEST_BRIDGE_SRC and PILOTHOUSE_TEST_BRIDGE_PYTHON"
)
def test_our_command_resolves_like_the_bare_preset(tmp_path):
    keys = [key for key in PRESETS if os.environ.get("PILOTHOUSE_TEST_BRIDGE_ONLY", "") in key]
    lines = []
    for key in keys:
        ours = preview(rendered_preset(key)).argv[1:]
        bare = [
            word for flag in PRESET_FLAGS + OTHER_FLAGS if flag in ours for word in (flag, ours[ours.index(flag) + 1])
        ]
        lines += [json.dumps(bare), json.dumps(ours)]
    subprocess.run(
        [PYTHON, Path(__file__).with_name("upstream_configs.py"), CHECKOUT, tmp_path],
        input="\n".join(lines).encode(),
        env=os.environ | {"BRIDGE_SRC": CHECKOUT, "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )

    def config(number):
        whole = yaml.safe_load((tmp_path / f"{number}.yaml").read_text())
        return {section: whole[section] for section in COMPARED}

    built = [number for number in range(len(keys)) if (tmp_path / f"{2 * number}.yaml").exists()]
    assert built, "upstream built no preset; is each model's config.json in the hub cache?"
    for number in built:
        assert config(2 * number + 1) == config(2 * number), keys[number]
