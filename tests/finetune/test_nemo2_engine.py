import pytest
from hypothesis import given
from hypothesis import strategies as st
from nemo2_cases import LAYOUT, OPTIONS, PRESETS, command_of, nemo2_run, nvidia_rows, sets, settings_of

from pilothouse_pod.checkpoints.store import newest_of_nemo
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.engines.nemo2 import export, train
from pilothouse_pod.engines.nemo2.models import OVERLAP, SOURCES
from pilothouse_pod.engines.nemo2.words import NemoObject, parse, word
from pilothouse_pod.engines.stage_commands import stage_command, weights_folder
from pilothouse_pod.records.exit_codes import FATAL, ConfigError
from pilothouse_pod.records.prepared import DataCounts, Prepared
from support.commands import chart, refusal

DROP = "trainer.callbacks.MegatronTokenDropCallback"
EXPORT = "mode=train data.allowMock=true export.enabled=true"
EFFECTS = {
    "train": {
        "data": NemoObject("PreTrainingDataModule"),
        "data.paths": ["0.7", "/shared/a", "0.3", "/shared/b"],
        "data.tokenizer.tokenizer_model": "/shared/t.model",
        "optim.lr_scheduler.min_lr": pytest.approx(1e-6),
        "trainer.strategy.ddp.check_for_nan_in_grad": True,
        "log.ckpt.dirpath": "/shared/run/checkpoints",
        "log.ckpt.every_n_train_steps": 100,
        "log.ckpt.save_top_k": -1,
        "resume.restore_config.path": "/shared/base",
        f"{OVERLAP}.overlap_param_gather_with_optimizer_step": False,
    },
    "validation": {
        "data.paths": {"train": ["/shared/a"], "validation": ["/shared/v"], "test": ["/shared/v"]},
        "trainer.val_check_interval": 10,
        "trainer.limit_val_batches": 1,
        "trainer.plugins.grad_reduce_in_fp32": True,
    },
    "train-moe": {DROP: False},
    "train-lora": {"optim.config.use_precision_aware_optimizer": False, "trainer.plugins.fp8_param_gather": False},
    "mxfp8": {"trainer.plugins": NemoObject("bf16_with_mxfp8_mixed"), f"{OVERLAP}.overlap_param_gather": False},
    "current-scaling": {"trainer.plugins.first_last_layers_bf16": False},
    "blockwise": {"trainer.plugins": NemoObject("bf16_with_fp8_subchannel_scaling_mixed")},
    "fsdp": {
        "trainer.strategy.fsdp": "megatron",
        "trainer.strategy.ddp.nccl_ub": True,
        "model.config.enable_cuda_graph": False,
    },
    "modules": {"model.config.recompute_modules": ["mlp", "core_attn"], "model.config.enable_cuda_graph": False},
    "layers": {"model.config.recompute_granularity": "full", "model.config.recompute_num_layers": 4},
    "offload": {"model.config.cpu_offloading": True, "model.config.cpu_offloading_num_layers": 8},
    "whole-iteration": {"model.config.cuda_graph_scope": "full_iteration"},
    "deepep": {"model.config.moe_enable_deepep": True, DROP: False},
    "deterministic": {"model.config.deterministic_mode": True},
    "outputs": {
        "log.wandb.project": "123",
        "log.tensorboard.save_dir": "/workload/scratch/spool/tensorboard",
        "trainer.callbacks.NsysCallback.start_step": 7,
        "trainer.callbacks.MemoryProfileCallback.ranks": [0, 3],
    },
    "chat": {
        "data": NemoObject("FineTuningDataModule"),
        "data.seed": 7,
        "optim.lr_scheduler": NemoObject("WarmupHoldAnnealScheduler"),
        "optim.lr_scheduler.hold_ratio": 0.875,
        "data.tokenizer.trust_remote_code": True,
    },
    "raw": {
        "data": NemoObject("PreTrainingDataModule"),
        "data.tokenizer.pretrained_model_name": "org/model",
        "optim.lr_scheduler": NemoObject("WarmupAnnealingScheduler"),
    },
    "constant": {"optim.lr_scheduler": NemoObject("WarmupPolicyScheduler"), "data.seed": None},
    "trace": {"trainer.callbacks.PytorchProfilerCallback.active_steps": 3},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_reaches_the_recipe(option):
    settings = settings_of(nemo2_run(OPTIONS[option]))
    assert {key: settings.get(key) for key in EFFECTS[option]} == EFFECTS[option]


def test_the_published_presets_are_nvidias_valid_rows(upstream):
    theirs = nvidia_rows(upstream)
    assert set(theirs) == {name for name, row in PRESETS.items() if row["published"] == "1"}
    columns = {"mbs": "mbs", "gbs": "gbs", "seq": "seq_len"} | {
        key: f"{key}_size" for key in ("tp", "pp", "cp", "vp", "ep")
    }
    for name, row in theirs.items():
        assert {key: PRESETS[name][key] or "1" for key in columns} == {k: row[c] for k, c in columns.items()}, name


def test_every_model_with_a_preset_has_a_recipe():
    assert {row["model"] for row in PRESETS.values()} == set(SOURCES)


@pytest.mark.parametrize(("platform", "published"), [("a4", True), ("a4x", False)])
def test_maverick_has_the_scripts_fusions_fp8_and_name(platform, published):
    assert chart(recipe="llama4-maverick-sft", platform=platform).run.preset.published == published
    run = chart("training.precision=fp8_mx", recipe="llama4-maverick-sft", platform=platform).run
    settings = settings_of(run)
    assert all(settings[f"model.config.{name}_fusion"] for name in ("cross_entropy_loss", "apply_rope", "moe_permute"))
    assert settings["trainer.plugins"] == NemoObject("bf16_with_fp8_mixed")
    assert settings["log.name"].endswith(f"_{run.nodes}nodes_tp8_pp1_cp1_vp1_ep32_etp8_1mbs_32gbs")
    for notice in ("fp8_mx becomes fp8_ds", "published no layout"):
        assert notice in " ".join(run.notices)


def test_overrides_win_and_change_the_environment():
    run = nemo2_run(
        "a3ultra model=llama3_70b",
        "trainer.strategy.virtual_pipeline_model_parallel_size=1",
        "trainer.strategy.ddp.nccl_ub=true",
        "model.config.cross_entropy_fusion_impl=native",
    )
    settings, env = settings_of(run), command_of(run).env
    assert settings["trainer.strategy.virtual_pipeline_model_parallel_size"] is None
    assert settings["model.config.cross_entropy_fusion_impl"] == "native"
    assert (env["NCCL_NVLS_ENABLE"], env["PYTORCH_CUDA_ALLOC_CONF"]) == ("1", None)


def test_only_a_run_with_a_real_tokenizer_calls_the_hub():
    assert command_of(nemo2_run(OPTIONS["mxfp8"])).hub_repos == ()
    assert command_of(nemo2_run(OPTIONS["deepep"])).hub_repos == ("Qwen/Qwen3-30B-A3B",)


@pytest.mark.parametrize(
    ("settings", "argument", "message"),
    [
        ("entrypoint=/shared/x.py", None, "cannot apply training.entrypoint"),
        ("model=mixtral_8x7b moe.overlap=true", None, "cannot apply training.moe.overlap"),
        ("model=mixtral_8x7b moe.dispatcher=hybridep", None, "only alltoall and deepep"),
        ("model=mixtral_8x7b moe.dispatcher=deepep", None, "not on Blackwell"),
        ("model=llama3_8b task=sft parallelism.cp=2", None, "does not pad packed examples"),
        ("checkpoint.loadFrom=/shared/old", None, "resumes only when it also saves"),
        ("model=llama3_70b checkpoint.interval=10", None, "set training.fsdp=false"),
        ("a3ultra precision=fp8_mx", None, "needs Blackwell"),
        ("cudaGraphs=transformer_engine", None, "captures whole layers"),
        ("cudaGraphs=true recompute.layers=2", None, "no CUDA graphs with recomputation"),
        ("seed=0", None, "only a seed above 0"),
        (f"model=gpt3_175b task=sft {LAYOUT} data.tokenizer=org/t", None, "training.task=pretrain"),
        ("model=gpt3_175b weights=org/model", None, "no importer"),
        (f"model=nemotron4_340b {EXPORT} fsdp=false", None, "it exports Llama 3 and 4"),
        (f"model=mixtral_8x7b task=lora {LAYOUT} {EXPORT}", None, "set training.export.merge=true"),
        (f"model=llama4_maverick_e128 task=lora {EXPORT}", "peft.target_modules=[linear_fc1]", "adapters on experts"),
        ("steps=50", "optimizer.lr=1", "the key starts with"),
        ("steps=50", "peft.dim=4", "set training.task=lora"),
    ],
)
def test_what_nemo_cannot_apply_is_refused(settings, argument, message):
    assert message in refusal(*sets(settings), values={"workload.arguments": [argument] if argument else []})


@given(st.one_of(st.text(), st.none(), st.booleans(), st.integers(), st.floats(0, 1), st.lists(st.text())))
def test_a_value_survives_its_word(value):
    assert parse(word("log.name", value)) == ("log.name", value)


@pytest.mark.parametrize(
    ("text", "value"),
    [("false", False), ("1e-4", 1e-4), ("[a_b, c]", ["a_b", "c"]), ("a=b c", "a=b c"), ("null", None)],
)
def test_values_read_as_people_write_them(text, value):
    assert parse(f"+peft.x={text}") == ("peft.x", value)


@pytest.mark.parametrize(("packs", "file", "batches"), [(0, "training", 0), (64, "validation", 1)])
def test_chat_is_validated_only_if_some_was_held_out(packs, file, batches):
    site = PodFacts(prepared=Prepared(folder="/shared/packs", parts=(DataCounts(name="validation", packs=packs),)))
    words = command_of(nemo2_run(OPTIONS["chat"]), site).argv
    assert f"data.packed_sequence_specs.packed_val_data_path=/shared/packs/{file}.npy" in words
    assert f"trainer.limit_val_batches={batches}" in words


def test_continued_pre_training_starts_from_the_import():
    run = nemo2_run(OPTIONS["raw"])
    assert settings_of(run)["resume.restore_config.path"] == weights_folder(run) != ""


def test_an_export_refuses_what_is_no_checkpoint_and_a_merge_whose_base_is_gone(tmp_path, capsys):
    run = nemo2_run(f"model=llama4_maverick_e128 task=lora {EXPORT} export.merge=true")
    words = stage_command(run, "export", (), PodFacts(exported=str(tmp_path))).argv[1:]
    assert export.main(words) == FATAL
    assert "is not a NeMo checkpoint" in capsys.readouterr().err
    for name, text in (("context/io.json", "{}"), ("weights/adapter_metadata.json", '{"model_ckpt_path": "/gone"}')):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    assert export.main(words) == FATAL
    assert "an adapter for /gone, which is gone" in capsys.readouterr().err


def test_only_known_parts_can_be_named():
    with pytest.raises(ConfigError, match="Unheard"):
        _ = NemoObject("Unheard").module


def test_resuming_takes_the_highest_finished_step(tmp_path):
    for name in ("step=9", "step=19", "step=29"):
        (tmp_path / name / "weights").mkdir(parents=True)
    (tmp_path / "step=29-unfinished").touch()
    (tmp_path / "step=39").mkdir()
    assert newest_of_nemo(str(tmp_path)) == tmp_path / "step=19"
    assert newest_of_nemo(str(tmp_path / "absent")) is None


@pytest.mark.parametrize(
    ("words", "message"),
    [(["oops"], "not an override"), (["--resume=/a", "--resume=/b"], "/b holds no finished"), ([], "no NeMo 2")],
)
def test_the_entry_file_refuses_what_a_restart_cannot_fix(words, message, tmp_path, capsys):
    assert train.main(["--recipe=llama3_8b", "--task=pretrain", f"--output={tmp_path}", *words]) == FATAL
    said = capsys.readouterr().err
    assert said.startswith("pilothouse: invalid configuration: ")
    assert message in said
