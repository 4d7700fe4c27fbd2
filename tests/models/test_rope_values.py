"""training.rope in the chart and the command. test_families_on_bridge.py compares what it does with transformers."""

import json

import pytest
from model_configs import GPU_ONLY, REAL, tiny

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.values.models import with_model
from pilothouse.values.rendering import render_all, resolve_changes
from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.bridge.faults import known_faults
from pilothouse_pod.engines.bridge.rope import asked_for
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.engines.stage_commands import stage_command
from support.commands import chart, refusal

TRAIN = {"training.mode": "train", "training.data.allowMock": True, "artifacts.bucket": "logs", "checks.layout": False}
YARN = {"yarnFactor": 4, "originalLength": 8192}
LLAMA = {"training.model": "llama3_8b", "training.precision": "bf16"}


def own(config):
    return {"training.modelConfig": json.dumps(config), "training.parallelism.tp": 1}


def test_a_model_of_the_catalogue_takes_another_rope_and_weights_with_the_old_one():
    values = TRAIN | LLAMA | {"training.rope": YARN | {"base": "2e6"}, "training.weights": "org/mine"}
    run = chart(values=values).run
    words = set(trainer_command(run, (), PodFacts()).argv)
    assert {"model.rotary_base=2000000.0", "model.yarn_rotary_scaling_factor=4.0", "model.rope_scaling=false"} <= words
    (given,) = (word for word in stage_command(run, "import", (), PodFacts()).argv if word.startswith("--given="))
    assert {"model.rotary_base", "model.position_embedding_type"} <= set(given.removeprefix("--given=").split(","))


def test_yarn_never_trains_under_a_graph_of_attention():
    qwen = TRAIN | {"training.model": "qwen3_30b_a3b", "training.precision": "bf16"}
    graphs = {"training.cudaGraphs": True, "training.cudaGraphScope": "attn"}
    changes = [{}, {"training.rope": YARN}, graphs, graphs | {"training.rope": YARN}]
    plain, scaled, asked, both = resolve_changes(Request(name="run").with_values(qwen), changes)
    assert "attn" in plain.tuning.graph_scope and asked
    assert (scaled.tuning.graphs, list(known_faults(scaled)), both) == ("", [], None)


@pytest.mark.parametrize(
    ("values", "rope", "named"),
    [
        (LLAMA, {"yarnFactor": 4}, "training.rope.originalLength"),
        (LLAMA, {"originalLength": 4096}, "training.rope.yarnFactor"),
        (LLAMA, YARN | {"yarnFactor": 0.25}, "training.rope.yarnFactor=0.25"),
        (LLAMA, {"base": 0}, "training.rope.base=0"),
        (LLAMA | {"workload.arguments": ["model.rotary_base=9"]}, {"base": 1e6}, "model.rotary_base"),
        (own(REAL["Mistral-7B"]), YARN, "training.rope.yarnFactor"),
        (own(GPU_ONLY["Gemma-3-27B"]), {"base": 1e6}, "training.rope.base"),
    ],
)
def test_a_rope_that_cannot_be_built_is_refused(values, rope, named):
    assert named in refusal(values=TRAIN | values | {"training.rope": rope})


@pytest.mark.thorough
def test_a_phases_own_config_may_have_another_rope_and_no_other_size(tmp_path):
    def runs(earlier=None, own=None, **changes):
        own_config = {"modelConfig": json.dumps(tiny("qwen3", **changes))} | (own or {})
        phases = [
            {"name": "main", "training": earlier or {}},
            {"name": "long", "inherit": "weights", "training": own_config},
        ]
        request = Request(name="p").with_values(TRAIN | {"training.steps": 9, "training.parallelism.tp": 1})
        return [each.run for each in render_all(with_model(request.with_values({"phases": phases}), str(file)))]

    (file := tmp_path / "config.json").write_text(json.dumps(tiny("qwen3")))
    assert ["model.rotary_base" in asked_for(run) for run in runs(rope_theta=5e6)] == [False, True]
    with pytest.raises(InputError, match="layers=4"):
        runs(num_hidden_layers=4)
    with pytest.raises(InputError, match="rope: null"):
        runs({"rope": {"base": 1e5}}, rope_theta=5e6)
    assert [run.rope.base for run in runs({"rope": {"base": 1e5}}, {"rope": None}, rope_theta=5e6)] == [1e5, 0]
