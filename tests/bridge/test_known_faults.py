"""Train mode's layouts, and the configurations that it keeps clear of."""

import pytest
import train_layouts

from pilothouse.planning.plan import make_plan
from pilothouse.values.rendering import resolve_many
from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.bridge.faults import known_faults
from pilothouse_pod.engines.command import PodFacts
from support.commands import chart, cli
from support.launchers import run_script
from support.presets import presets_of

TRAIN = ("training.mode=train,training.data.allowMock=true,artifacts.bucket=logs",)
QWEN = "model=qwen3_30b_a3b precision=bf16"
DEEPSEEK_LORA = "model=deepseek_v3 precision=bf16 task=lora parallelism.ep=8"


@pytest.mark.parametrize("engine", ["bridge", "nemo2"])
def test_in_train_mode_every_preset_fits_without_fsdp_and_keeps_its_batch(engine):
    rows = presets_of(engine)
    benchmarks, runs = (
        resolve_many([train_layouts.values_of(engine, row, mode) for row in rows.values()])
        for mode in ("benchmark", "train")
    )
    for key, benchmark, run in zip(rows, benchmarks, runs, strict=True):
        assert (key, train_layouts.objection(benchmark, run), make_plan(run).problems) == (key, "", ())
        assert (run.global_batch_size, run.sequence_length) == (benchmark.global_batch_size, benchmark.sequence_length)
        assert run.tuning.safe_numerics and not (run.tuning.fsdp or run.tuning.cutedsl)
        if engine == "bridge":  # with other graphs it would get no proofs, and no loss for each source
            assert run.tuning.graphs in ("", "transformer_engine"), key


def test_fsdp_in_train_mode_is_only_for_who_asks():
    default, asked = (chart(*TRAIN, *more, recipe="llama3-70b-bf16").run for more in ((), ["training.fsdp=true"]))
    assert (default.tuning.fsdp, asked.tuning.fsdp, asked.layout.pp) == (False, True, 1)


def test_on_too_few_gpus_for_the_presets_layout_the_command_chooses_another():
    words = ["plan", "llama3-70b-bf16", "--gpus", 16, "--set", *TRAIN, "--json"]
    chosen, kept = cli(*words), cli(*words, "-tp", 2)
    assert (chosen.json["memory"]["verdict"], "with Helm, add --set" in chosen.err) == ("fits", True)
    assert (kept.json["memory"]["verdict"], "with Helm" in kept.err) == ("tight", False)


def run_of(settings, overrides):
    sets = [word if word.startswith("workload.") else f"training.{word}" for word in settings.split()]
    return chart(*TRAIN, *sets, "checks.layout=false", values={"workload.arguments": overrides.split()}).run


@pytest.mark.parametrize(
    ("settings", "overrides", "fault"),
    [
        (f"{QWEN} parallelism.tp=2 parallelism.ep=1", "", "would drift apart"),
        (f"{QWEN} parallelism.tp=2 parallelism.ep=1 parallelism.etp=2", "", None),
        ("model=deepseek_v3 parallelism.pp=2 parallelism.vp=1 parallelism.layout=Et*61m|L", "", "prediction layer"),
        ("model=deepseek_v3 fsdp=true", "", "two copies of the embedding"),
        ("model=llama3_70b task=sft parallelism.cp=2 workload.image=nvcr.io/nvidia/nemo:26.06", "", "divides packed"),
        ("model=llama3_70b task=sft parallelism.cp=2", "", None),
        ("model=gpt_oss_120b precision=bf16 cudaGraphs=true", "", "without YaRN's positions"),
        ("model=gpt_oss_120b precision=bf16 cudaGraphs=true cudaGraphScope=moe_router", "", None),
        ("model=deepseek_v3 precision=nvfp4 moe.overlap=true", "", "would not train in nvfp4"),
        (f"{QWEN} task=sft parallelism.ep=8 moe.overlap=true", "", "attend to each other"),
        (QWEN, "optimizer.optimizer_cpu_offload=True", "would replace loaded weights"),
        (DEEPSEEK_LORA, "model.use_transformer_engine_op_fuser=true", "an adapter's updates"),
        (DEEPSEEK_LORA, "peft.target_modules=[linear_proj,linear_fc1]", "adapters on experts"),
        (DEEPSEEK_LORA, "peft.target_modules=[]", "adapters on experts"),
        (DEEPSEEK_LORA, "peft.target_modules=[linear_q_down_proj]", None),
        (f"{DEEPSEEK_LORA} parallelism.tp=2", "peft.target_modules=[linear_q_down_proj]", "would mix tokens"),
    ],
)
def test_a_configuration_that_would_train_a_wrong_model_has_no_valid_plan(settings, overrides, fault):
    run = run_of(settings, overrides)
    found = list(known_faults(run))
    assert [fault in text for text in found] == ([True] if fault else [])
    assert set(found) <= set(make_plan(run).problems)


def test_with_tensor_parallelism_the_default_adapter_leaves_the_down_projections_alone():
    for tp, adapted in ((1, True), (2, False)):
        settings = trainer_command(run_of(f"{DEEPSEEK_LORA} parallelism.tp={tp}", ""), (), PodFacts()).entry.settings
        assert ("linear_kv_down_proj" in " ".join(settings)) == adapted


@pytest.mark.slow
def test_a_pod_refuses_one_that_came_by_helm_alone(tmp_path):
    values = {"platform": "a3ultra", "training.engine": "bridge", "training.mode": "train", "workload.gpus": 2}
    values |= {"training.model": "llama3_8b", "training.precision": "bf16", "training.data.allowMock": True}
    run = run_script("exit 0", tmp_path, values | {"workload.arguments": ["optimizer.optimizer_cpu_offload=true"]})
    assert (run.exit_codes, "would replace loaded weights" in run.outcome.reason) == ([42], True)
