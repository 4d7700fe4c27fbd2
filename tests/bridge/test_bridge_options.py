"""Values and overrides take effect in run_script.py's terms, or are refused."""

import ast
import functools
import json
import os
import shlex

import pytest

from pilothouse.planning.plan import plan_for
from pilothouse.planning.rules.override_keys import bridge_keys
from pilothouse.values.rank_preview import preview
from pilothouse.values.recipes import request_for
from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.bridge.rules import ARGUMENTS
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.spec.overrides import assignments, hydra_word
from pilothouse_pod.spec.settings import settings_by_override
from support.commands import chart, refusal
from support.launchers import run_script
from support.wheels import wheel

TRAIN = "mode=train configSource=script data.allowMock=true steps=10000"
FOLDER = "/artifacts/llama31-405b-fp8mx"
OUTPUT = "/workload/scratch/output"
SMALL = "model=llama3_70b"
# Settings under `training` (or workload.*), overrides, and what the command must hold; a leading ! means must not.
CASES = [
    ("workload.gpus=128", "train.global_batch_size=1536", ["--global_batch_size 1536"]),
    ("parallelism.tp=2", "model.tensor_model_parallel_size=8", ["--tensor_model_parallel_size 8"]),
    ("", "model.sequence_parallel=false", ["model.tensor_model_parallel_size=4", "!--tensor_model_parallel_size"]),
    ("", "model.virtual_pipeline_model_parallel_size=null", ["--virtual_pipeline_model_parallel_size None"]),
    ("", "logger.save_config_filepath=/x.yaml", ["--save_config_filepath /x.yaml"]),
    ("", "checkpoint.save_interval=7", [f"--save_dir {FOLDER}/checkpoints --save_interval 7"]),
    ("", "checkpoint.save=${ARTIFACT_DIR}/c", [f"--save_dir {FOLDER}/c --save_interval 5", f"--load_dir {FOLDER}/c"]),
    (f"{SMALL} fsdp=true parallelism.pp=1", "checkpoint.load=/artifacts/old", ["--load_dir /artifacts/old"]),
    ("", "train.train_iters=200", ["--max_steps 200", "scheduler.lr_decay_iters=200"]),
    ("steps=200", "scheduler.lr_decay_iters=9", ["scheduler.lr_decay_iters=9", "!scheduler.lr_decay_iters=200"]),
    ("", "train.manual_gc_interval=5", ["!train.manual_gc_interval=100"]),
    ("", "dataset.sequence_length=4096", ["model.seq_length=4096", "!--seq_length"]),
    ("", "dataset.num_workers=2 model.num_layers=254", ["model.num_layers=254", "!--num_layers"]),
    ("", "--use_tokendrop true", ["--use_tokendrop true"]),
    ("learningRate=0.001 minLearningRate=0 warmupSteps=3", "", ["optimizer.lr=0.001", "min_lr=0", "warmup_iters=3"]),
    (f"{SMALL} cudaGraphs=true", "", ["--cuda_graph_impl transformer_engine --cuda_graph_scope attn,mlp"]),
    (f"{SMALL} cudaGraphs=full_iteration", "", ["model.cuda_graph_impl=full_iteration", "!--cuda_graph_impl"]),
    ("model=llama3_8b fsdp=true", "", ["--cuda_graph_impl none", "--use_megatron_fsdp true"]),
    (f"{SMALL} fsdp=true", "ddp.average_in_collective=true", ["ddp.use_megatron_fsdp=true", "!--use_megatron_fsdp"]),
    ("userBuffers=true", "", ["--nccl_ub true"]),
    ("recompute.layers=2", "", ["--recompute_num_layers 2"]),
    ("recompute.layers=2", "model.recompute_method=uniform", ["granularity=full", "!--recompute_num_layers"]),
    ("recompute.modules={mlp,core_attn}", "", ["--recompute_modules mlp,core_attn"]),
    ("model=deepseek_v3 precision=bf16", "model.recompute_modules=[]", ["model.recompute_granularity=null"]),
    (f"{SMALL} offloadLayers=10 parallelism.pp=1", "", ["--activation_offload_layers 10"]),
    (f"{SMALL} precision=bf16 offloadLayers=0", "", ["model.cpu_offloading=false"]),
    ("model=deepseek_v3 parallelism.vp=2", "", ["--pipeline_model_parallel_layout Et*8|(t*8|)*6t*5mL"]),
    ("model=deepseek_v3 moe.overlap=false moe.dispatcher=alltoall", "", ["parallel_comm=false", "backend None"]),
    ("model=qwen3_30b_a3b precision=bf16 moe.overlap=true parallelism.etp=1", "", ["--moe_a2a_overlap true"]),
    (
        "profile.nsys=true",
        "",
        ["use_nsys_profiler=true", "profile_step_start=5", "profile_ranks=[0]", "!--enable_nsys"],
    ),
    ("profile.pytorch=true", "", ["profiling.use_pytorch_profiler=true", f"logger.tensorboard_dir={OUTPUT}/"]),
    ("profile.memory=true", "", ["profiling.record_memory_history=true", f"memory_snapshot_path={OUTPUT}/"]),
    ("tensorboard=true dryRun=true deterministic=true", "", ["tensorboard_dir=", "--dryrun", "--deterministic"]),
    ("wandb.project=a:b wandb.entity=e workload.wandbKey=open-sesame", "", ["wandb_project='a:b'", "!open-sesame"]),
    (
        f"{TRAIN} checkpoint.reshardable=true",
        "",
        [
            "ddp.check_for_nan_in_grad=true",
            "rerun_state_machine.check_for_nan_in_loss=true",
            "scheduler.lr_decay_iters=10000 scheduler.lr_warmup_iters=100",
            f"--save_dir {FOLDER}/checkpoints",
            f"--load_dir {FOLDER}/checkpoints",
            "train.exit_signal_handler=true",
            "checkpoint.dist_ckpt_optim_fully_reshardable=true",
        ],
    ),
    (f"{TRAIN} model=deepseek_v3", "", ["force_load_balancing=false", "--cuda_graph_impl none", "paged_stash=false"]),
    (f"{TRAIN} {SMALL} precision=bf16", "", ["checkpoint.ckpt_format=fsdp_dtensor"]),
    (
        "mode=train configSource=script data.paths={/artifacts/a.bin} data.tokenizer=/artifacts/tok "
        "sequenceLength=4096 data.order=megatron",
        "optimizer.lr=1",
        [
            "--data rp2 --dataset_paths /artifacts/a --index_mapping_dir",
            "--tokenizer_type HuggingFaceTokenizer --tokenizer_model /artifacts/tok",
            "dataset.sequence_length=4096",
        ],
    ),
    (
        "data.paths={/artifacts/a} workload.image=nvcr.io/nvidia/nemo:26.08 validation.interval=5",
        "",
        ["dataset.seq_length=8192", "!dataset.sequence_length", "train.eval_iters=1", "timeout_minutes=46"],
    ),
    ("", "", ["--cuda_graph_impl none", "recompute_granularity=null", "cpu_offloading=false", "!timeout_minutes"]),
    (f"{SMALL} task=lora", "", ["--task lora", "--pretrained_checkpoint", "--data squad_packed"]),
]


def options(settings, overrides):
    sets = [word if word.startswith("workload.") else f"training.{word}" for word in settings.split()]
    return sets, {"values": {"artifacts.bucket": "logs", "workload.arguments": shlex.split(overrides)}}


@functools.cache
def argv_of(settings, overrides):
    sets, values = options(settings, overrides)
    return preview(chart(*sets, **values)).argv


@pytest.mark.parametrize(("settings", "overrides", "expected"), CASES, ids=[f"{a} {b}" for a, b, _ in CASES])
def test_takes_effect(settings, overrides, expected):
    line = " ".join(argv_of(settings, overrides))
    assert [text for text in expected if (text.lstrip("!") in line) == text.startswith("!")] == []


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        ("", "trainer.max_steps=100", "use train.train_iters"),
        ("", "trainer.strategy.context_parallel_size=2", "write model. in place of"),
        ("", "optim.config.lr=1", "NeMo 2 key"),
        ("", "dataset.blend=null", "use training.data"),
        ("", "dataset.reset_attention_mask=true", "reads no mask"),
        ("", "train.rampup_batch_size=[8,8,100]", "no working ramp"),
        ("", "train.step_batch_size_schedule=0:8", "no working ramp"),
        ("", "checkpoint.verify_integrity=true", "never reads it"),
        ("mode=train data.allowMock=true", "--use_tokendrop true", "set training.configSource=script"),
        ("", "train.train_samples=1000", "conflicts with training.steps"),
        ("", "scheduler.lr_warmup_samples=10", "conflicts with training.steps"),
        ("steps=10", "scheduler.lr_warmup_iters=10", "below the 10 steps"),
        ("warmupSteps=8", "scheduler.lr_decay_iters=5", "training.warmupSteps=8 must be below the 5 steps"),
        ("warmupSteps=2", "scheduler.lr_warmup_fraction=0.1", "conflicts with a warm-up in steps"),
        (f"{SMALL} task=lora fsdp=true", "", "base model under FSDP; unset training.fsdp"),
        (
            "workload.image=nvcr.io/nvidia/nemo:26.08 model=gpt_oss_20b variant=v3",
            "",
            "has no preset v3 for gpt_oss_20b in fp8_mx",
        ),
        ("configSource=library entrypoint=/x.py", "", "runs no script"),
        ("configSource=library", "--use_tokendrop true", "a flag of run_script.py"),
        ("model=deepseek_v3", "rerun_state_machine.check_for_nan_in_loss=true", "set training.cudaGraphs=false"),
        (f"{SMALL} precision=bf16", "ddp.use_megatron_fsdp=false", "cannot switch off"),
        ("", "model.tensor_model_parallel_size=3", "does not divide"),
        ("", "model.num_layers=100", "does not divide the 102 layers"),
        ("", "train.global_batch_size=${a.b}", "a plain whole number"),
        ("", "model.virtual_pipeline_model_parallel_size=None", "must be null"),
        ("", "dist.use_sharp=true", "SHARP does not exist"),
        ("", "--lr 1e-4", "use training.learningRate"),
        ("", "--seq_length=4096", "use training.sequenceLength"),
        ("", "--num_layers 4", "model.num_layers=N"),
        ("", "--enable_vboost true", "does nothing"),
        ("", "--made_up", "has no such flag"),
    ],
)
def test_is_refused(settings, overrides, message):
    sets, values = options(settings, overrides)
    assert message in refusal(*sets, **values)


def test_fsdp_turns_cuda_graphs_off_with_a_notice():
    assert "CUDA graphs are turned off" in chart("training.model=llama3_8b", "training.fsdp=true").run.notices[-1]


@pytest.mark.parametrize(("override", "notice"), [("+model.typo=1", "misspelt"), ("trian.steps=1", "in no section")])
def test_an_override_that_may_be_a_typo_gets_a_notice(override, notice):
    assert notice in chart(values={"workload.arguments": [override]}).run.notices[-1]


@pytest.mark.parametrize("engine", ["bridge", "smoke", "nemo2"])
@pytest.mark.parametrize(
    ("limit", "minutes"), [("startupTimeout=2h", 121), ("saveTimeout=1h", 66), ("startupTimeout=1m", 21)]
)
def test_collectives_wait_longer_than_the_watchdog(engine, limit, minutes):
    rank = preview(chart(f"training.engine={engine}", f"resilience.{limit}"))
    seconds = rank.env.get("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC")
    assert seconds == str(60 * minutes) or f"dist.distributed_timeout_minutes={minutes}" in rank.argv


def test_hub_files_are_those_that_the_ranks_will_open():
    qwen = trainer_command(chart("training.model=qwen3_30b_a3b").run, [], PodFacts(bridge_bootstraps=True))
    assert qwen.hub_repos == ("Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B@ad44e777bcd18fa416d9da3bd8f70d33ebb85d39")
    sets, values = options(f"{SMALL} task=lora finetune.source=me/mine", "")
    assert trainer_command(chart(*sets, **values).run, [], PodFacts()).hub_repos == ("me/mine",)


def test_an_override_that_a_launcher_adds_beats_our_flag():
    argv = trainer_command(chart().run, ["train.global_batch_size=64"], PodFacts()).argv
    assert argv[argv.index("--global_batch_size") + 1] == "64"


def test_load_from_is_used_only_until_the_run_has_its_own_checkpoint():
    sets, values = options(f"{TRAIN} checkpoint.loadFrom=/artifacts/old", "")
    run = chart(*sets, **values).run
    for resumes, folder in ((False, "/artifacts/old"), (True, f"{FOLDER}/checkpoints")):
        assert f"--load_dir {folder}" in " ".join(trainer_command(run, [], PodFacts(resumes=resumes)).argv)


def test_the_26_08_image_starts_from_bootstrap_and_keeps_its_own_environment():
    sets, values = options(f"{SMALL} task=lora workload.gpus=16 workload.image=nvcr.io/nvidia/nemo:26.08", "")
    rank = preview(chart(*sets, **values))
    assert rank.argv[0].endswith("/scripts/performance/bootstrap.py")
    assert "--task peft" in " ".join(rank.argv)
    assert "--num_gpus 8 " in " ".join(rank.argv)  # the preset's, which is what selects it there
    assert "NVTE_FWD_LAYERNORM_SM_MARGIN" not in rank.env


@pytest.mark.parametrize("script", ["run_script.py", "bootstrap.py"])
def test_the_pod_finds_the_version_and_profiles_land_in_the_artifacts(tmp_path, monkeypatch, script):
    for name in {"run_script.py", script}:
        (tmp_path / name).write_text(f"print('started {name}')")
    (tmp_path / "nsys").write_text(
        "#!/bin/bash\nshift\nwhile [[ $1 == --* ]]; do\n"
        '[[ $1 == --output=* ]] && echo x >"${1#*=}.nsys-rep"; shift; done\nexec "$@"'
    )
    (tmp_path / "nsys").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    training = {"engine": "bridge", "model": "llama3_8b", "precision": "bf16", "profile": {"nsys": True}}
    values = {"training": training | {"entrypoint": str(tmp_path / "run_script.py")}}
    run = run_script('RANK=0 python3 "$PILOTHOUSE_RUNTIME" rank "$@"', tmp_path / "out", values, pods=1)
    assert f"started {script}" in run.log()
    assert (run.attempts[0][0] / "files/nsys-rank-0.nsys-rep").exists()


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("a-b/c.d", "a-b/c.d"),
        ("true", "'true'"),
        ("12", "'12'"),
        ("it's ${x}\\", r"'it\'s \${x}\\'"),
        ((0, 1), "[0,1]"),
    ],
)
def test_our_own_override_values_stay_text_to_hydra(value, text):
    assert hydra_word("key", value) == f"key={text}"


def test_every_flag_that_we_emit_exists_and_every_other_is_accounted_for(upstream):
    versions = json.loads(upstream("data/bridge_flags.json").read_text())
    known = [{name for flag in flags for name in flag["flags"]} for flags in versions.values()]
    scripted = [argv for case in CASES if not (argv := argv_of(*case[:2]))[0].endswith("/library.py")]
    emitted = {word for argv in scripted for word in argv if word.startswith("--")}
    assert len(emitted) > 30
    assert all(emitted <= names for names in known)
    assert {*ARGUMENTS.passed_flags, *ARGUMENTS.refused_flags} == set.union(*known)


def config_fields():
    """Section of Bridge's ConfigContainer -> its fields, read from the classes' source."""
    fields, bases, annotations = {}, {}, {}
    for archive in (wheel("megatron-bridge", "0.5.1"), wheel("megatron-core", "0.18.2")):
        for name in archive.namelist():
            ours = "/models/" not in name[22:]
            if name.endswith(("config.py", "comm_overlap.py", "gpt_provider.py", "mixed_precision.py")) and ours:
                tree = ast.parse(archive.read(name))
                imports = [a for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for a in node.names]
                aliases = {alias.asname: alias.name for alias in imports}
                for node in (node for node in tree.body if isinstance(node, ast.ClassDef)):
                    own = {n.target.id: n.annotation for n in node.body if isinstance(n, ast.AnnAssign)}
                    fields.setdefault(node.name, set()).update(own)
                    bases.setdefault(node.name, set()).update(aliases.get(b, b) for b in map(ast.unparse, node.bases))
                    annotations |= own if node.name == "ConfigContainer" else {}

    def inherited(name):
        return fields.get(name, set()).union(*(inherited(base) for base in bases.get(name, set()) - {name}))

    def classes(annotation):
        return [node.id for node in ast.walk(annotation) if isinstance(node, ast.Name)]

    return {section: set().union(*map(inherited, classes(kind))) for section, kind in annotations.items()}


def test_every_override_key_that_we_emit_or_read_exists_in_the_wheels():
    sections = config_fields()
    keys = {key for case in CASES for key in assignments(argv_of(*case[:2]))} | {*settings_by_override("bridge")}
    keys.remove("dataset.sequence_length")  # Bridge adds it to the dataset's config by hand
    assert len(keys) > 70
    assert [key for key in keys if key.split(".")[1] not in sections[key.split(".")[0]]] == []
    assert "made_up" not in sections["model"]
    assert sections.keys() <= set(ARGUMENTS.sections)


@pytest.mark.parametrize(
    ("override", "sets", "message"),
    [
        ("train.global_batch_sise=8", "", "no setting train.global_batch_sise; did you mean train.global_batch_size?"),
        ("train.weight_decay=0.1", "", "did you mean optimizer.weight_decay?"),
        ("optimizer.weight_decay=0.1", "", None),
        ("optimizer.lr=1e-4 train.global_batch_size=512", "", "holds a second override"),
        ("logger.wandb_exp_name=my run (1)", "", "quote it"),
        ("logger.wandb_exp_name='my run (1)'", "", None),
        ("optimizer.lr=abc", "", "is not a number"),
        ("scheduler.lr_warmup_iters=100", "", "below the 50 steps"),
        ("+model.new=1", "", None),
        ("model.new=1", "workload.image=nvcr.io/nvidia/nemo:26.08", None),
    ],
)
def test_a_mistyped_key_makes_the_plan_invalid_where_the_keys_are_known(override, sets, message):
    request = request_for(None).with_values({"workload.arguments": [override]}).with_set(*sets.split())
    problems = plan_for(request).problems
    assert message in problems[0] if message else not problems


def test_the_table_of_keys_has_every_key_that_we_emit():
    keys = {key for case in CASES for key in assignments(argv_of(*case[:2]))}
    known = {f"{section}.{name}" for section, names in bridge_keys().items() for name in names}
    assert {key for key in keys - known if not key.startswith("dataset.")} == set()
