"""Every name and keyword that we use of NeMo and Megatron-Bridge exists in their wheels' source."""

import ast
from functools import cache

import pytest
from nemo2_cases import OPTIONS, PRESETS, nemo2_run, preset_run, settings_of

from pilothouse_pod.engines.nemo2.models import SOURCES
from pilothouse_pod.engines.nemo2.words import NemoObject
from support import ROOT
from support.wheels import wheel

WHEELS = {"nemo": ("nemo_toolkit", "2.5.3"), "megatron.bridge": ("megatron-bridge", "0.5.1")}
WHEELS["megatron.core"] = ("megatron-core", "0.18.2")  # the opt-in test checks against the image's 0.14
TRAINERS = ROOT / "charts/llama-pretrain/charts/runtime/pilothouse_pod/engines"
LLM = "nemo.collections.llm"
OWNERS = {  # the classes behind the parts of a stock recipe
    "": [(f"{LLM}.api", "finetune")],
    "data": [(f"{LLM}.gpt.data.mock", "MockDataModule"), (f"{LLM}.gpt.data.squad", "SquadDataModule")],
    "data.packed_sequence_specs": [(f"{LLM}.gpt.data.packed_sequence", "PackedSequenceSpecs")],
    "log": [("nemo.lightning", "NeMoLogger")],
    "model.config": [
        (f"{LLM}.gpt.model.base", "GPTConfig"),
        ("megatron.core.transformer.transformer_config", "TransformerConfig"),
        ("megatron.core.model_parallel_config", "ModelParallelConfig"),
    ],
    "optim": [("nemo.lightning.pytorch.optim.megatron", "MegatronOptimizerModule")],
    "optim.config": [("megatron.core.optimizer.optimizer_config", "OptimizerConfig")],
    "optim.lr_scheduler": [("nemo.lightning.pytorch.optim.lr_scheduler", "CosineAnnealingScheduler")],
    "trainer.plugins": [("nemo.lightning", "MegatronMixedPrecision")],
    "trainer.strategy": [("nemo.lightning", "MegatronStrategy")],
    "trainer.strategy.ddp": [("megatron.core.distributed", "DistributedDataParallelConfig")],
}
LIGHTNING = ("trainer", "log.tensorboard", "log.wandb")  # their wheel is not at hand; the opt-in test builds them
INHERITED = {"log.ckpt.dirpath", "log.ckpt.filename"}  # from Lightning too


@cache
def source(module):
    archive = wheel(*next(name for prefix, name in WHEELS.items() if module.startswith(prefix)))
    path = module.replace(".", "/")
    found = {f"{path}.py", f"{path}/__init__.py"} & set(archive.namelist())
    return (ast.parse(archive.read(*found)), f"{path}/__init__.py" in found) if found else (None, False)


@cache
def definition(module, name):
    tree, is_package = source(module)
    for node in ast.walk(tree):
        if getattr(node, "name", None) == name and not isinstance(node, ast.alias):
            return node
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == name:
            return node
        if isinstance(node, ast.ImportFrom) and name in [alias.asname or alias.name for alias in node.names]:
            package = module.rsplit(".", node.level - is_package)[0] if node.level else ""
            return definition(f"{package}.{node.module}".strip("."), name)
    assert source(f"{module}.{name}")[0], f"{module} has no {name}"
    return None


def keywords(module, name):
    node = definition(module, name)
    if isinstance(node, ast.ClassDef):
        if not (init := [item for item in node.body if getattr(item, "name", "") == "__init__"]):
            return {item.target.id for item in node.body if isinstance(item, ast.AnnAssign)}
        node = init[0]
    return {argument.arg for argument in node.args.args + node.args.kwonlyargs}


def unknown_keys(settings):
    unknown = set()
    for key, value in settings.items():
        parent, _, name = key.rpartition(".")
        part = NemoObject(name) if parent == "trainer.callbacks" else value
        if isinstance(part, NemoObject) and not part.module.startswith("lightning"):
            definition(part.module, part.name)
        if parent in (*LIGHTNING, "trainer.callbacks") or key in INHERITED or ".tp_comm_overlap_cfg." in key:
            continue
        owner = (
            NemoObject(parent.rpartition(".")[2]) if parent.startswith("trainer.callbacks.") else settings.get(parent)
        )
        owners = [(owner.module, owner.name)] if owner and parent != "trainer.plugins" else OWNERS[parent]
        if not any(name in keywords(*where) for where in owners):
            unknown.add(key)
    return unknown


# One preset of each model, task and precision, and Blackwell's too where its overlap settings have other names.
BY_GPU = ("gpt3_175b", "llama31_405b", "llama3_70b", "nemotron4_340b")
KINDS = {
    (row["model"], row["task"], row["precision"], row["gpu"] == "h100" and row["model"] in BY_GPU): name
    for name, row in PRESETS.items()
}


@pytest.mark.parametrize("name", [*KINDS.values(), *OPTIONS])
def test_every_setting_is_a_keyword_of_its_class(name):
    run = preset_run(name) if name in PRESETS else nemo2_run(OPTIONS[name])
    assert unknown_keys(settings_of(run)) == set()


def test_the_check_catches_the_misspelling_in_nemos_own_recipe():
    key = "trainer.strategy.expert_tensor_model_parallel_size"
    assert unknown_keys({key: 8}) == {key}


@pytest.mark.parametrize(("model", "task"), sorted({(row["model"], row["task"]) for row in PRESETS.values()}))
def test_each_stock_recipe_takes_the_keywords_we_call_it_with(model, task):
    module = f"{LLM}.recipes.{SOURCES[model].recipe}"
    if task == "pretrain":
        assert ("performance_mode" in keywords(module, "pretrain_recipe")) != model.startswith("qwen3")
        flops = definition("nemo.lightning.pytorch.callbacks.flops_callback", "_model_flops_map")
        assert SOURCES[model].flops in [key.value for key in flops.value.keys]
    else:
        assert keywords(module, "finetune_recipe") >= {"peft_scheme", "packed_sequence", "performance_mode"}


@pytest.mark.parametrize(
    "path", [*(f"nemo2/{name}.py" for name in ("train", "callbacks", "importing", "exporting")), "bridge/stages.py"]
)
def test_what_the_entry_files_import_and_call_exists(path):
    nodes = list(ast.walk(ast.parse((TRAINERS / path).read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith(tuple(WHEELS))]
    modules = {alias.name: node.module for node in imports for alias in node.names}
    assert modules
    for name, module in modules.items():
        definition(module, name)
    for call in (node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in modules):
        if call.func.id != "TokenizerConfig":  # whose fields come from a base class outside the wheel
            assert {keyword.arg for keyword in call.keywords} <= keywords(modules[call.func.id], call.func.id)
