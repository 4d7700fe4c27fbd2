"""Our entry's own mechanisms. test_final_configs.py has it on the real library."""

from types import SimpleNamespace

import pytest

from pilothouse_pod.engines.bridge import saved
from pilothouse_pod.engines.bridge.saved import saved_in
from support.launchers import run_script

LLAMA_3 = {"num_layers": 32, "rope_scaling": False, "rope_scaling_factor": 1.0, "rotary_base": 500000}
BOOTSTRAP = """import os, sys
os.environ["FROM_THE_PRESET"] = "yes"
script = __file__.replace("bootstrap", "run_script")
os.execvpe(sys.executable, [sys.executable, script, *sys.argv[1:]], dict(os.environ))
"""
SCRIPT = """import os, sys
import megatron.bridge.training.pretrain
print("started", os.environ["FROM_THE_PRESET"], sys.argv[1:3], sys.argv[-1])
"""


def test_the_entry_follows_bootstrap_into_the_script_and_warns_of_a_bridge_that_it_cannot_enter(tmp_path):
    (tmp_path / "megatron/bridge/training").mkdir(parents=True)
    for name, text in {"bootstrap": BOOTSTRAP, "run_script": SCRIPT, "megatron/bridge/training/pretrain": ""}.items():
        (tmp_path / f"{name}.py").write_text(text)
    training = {
        "engine": "bridge",
        "model": "llama3_8b",
        "precision": "bf16",
        "entrypoint": f"{tmp_path}/run_script.py",
    }
    values = {"training": training, "workload.arguments": ["rng.seed=1"]}
    run = run_script('RANK=0 python3 "$PILOTHOUSE_RUNTIME" rank "$@"', tmp_path / "out", values, pods=1)
    assert run.outcome.succeeded
    assert "started yes ['--model_family_name', 'llama'] rng.seed=1" in run.log()
    assert "warning: this Megatron-Bridge has no runtime_config_update" in run.log()


@pytest.mark.parametrize(
    ("theirs", "given", "named"),
    [
        ({}, [], None),
        ({"rope_scaling_factor": 8.0}, [], None),
        (
            {"rope_scaling": True, "rope_scaling_factor": 8.0},
            [],
            "model.rope_scaling=true model.rope_scaling_factor=8.0,",
        ),
        ({"rotary_base": 10000}, ["model.rotary_base"], None),
        ({"num_layers": 80}, ["model.rotary_base"], "model.num_layers=80, against 32"),
    ],
)
def test_weights_of_another_architecture_are_named_with_the_overrides_that_would_fit(theirs, given, named):
    found = saved.differences("x", LLAMA_3 | theirs, LLAMA_3, given)
    assert named in found[0] if named else not found


def test_a_pretrained_checkpoint_is_compared_by_what_it_recorded(tmp_path):
    assert saved_in(str(tmp_path)) is None
    (tmp_path / "iter_0000000").mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("0")
    (tmp_path / "iter_0000000/run_config.yaml").write_text("model: {num_layers: 32, rope_scaling: true}")
    (found,) = saved.checkpoint_differences(SimpleNamespace(**LLAMA_3), saved_in(str(tmp_path)), [])
    assert "model.rope_scaling=true" in found
