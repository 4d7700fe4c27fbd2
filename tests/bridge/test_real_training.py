"""The real Megatron-Bridge trains a real model, cut down, through the chart, the supervisor and torchrun."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from real_bridge import SCRIPT, python_path

from pilothouse.clients.request import Request
from pilothouse.paths import CHART
from pilothouse.report.build import report_for
from pilothouse.values.models import with_model
from support.commands import cli
from support.launchers import Recorder, run_request
from support.small_model import SEEN, Loaded, harbour_text, write_model, write_text

pytestmark = [pytest.mark.timeout(900), pytest.mark.thorough]
SMOLLM2 = {
    "num_layers": 2,
    "hidden_size": 576,
    "ffn_hidden_size": 1536,
    "num_attention_heads": 9,
    "num_query_groups": 3,
    "kv_channels": 64,
    "vocab_size": 4096,
    "rotary_base": 100000,
    "share_embeddings_and_output_weights": "true",
}
FINE_TUNE_STEPS, PRE_TRAINING_STEPS = 8, 8


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bridge")
    write_model(folder / "model")
    (folder / "chat.jsonl").write_text(SEEN)
    program = [sys.executable, Path(__file__).with_name("make_fixtures.py"), folder]
    subprocess.run(program, env=os.environ | {"PYTHONPATH": python_path()}, check=True)
    return folder


def train(files, name, training, *overrides, gpus=1, watcher=None, without=(), model=None, launcher=None):
    """With no `model`, Llama 3 70B, which has presets for all three tasks. Overrides give it SmolLM2's shape."""
    shape = [f"model.{key}={value}" for key, value in SMOLLM2.items() if key not in without and not model]
    env = {"PYTHONPATH": python_path(), "PILOTHOUSE_TEST_FIXTURES": str(files), "OMP_NUM_THREADS": "1"}
    common = {
        "mode": "train",
        "model": "llama3_70b",
        "precision": "bf16",
        "parallelism": {"tp": 1, "pp": 1, "cp": 1},
        "globalBatchSize": gpus,
        "sequenceLength": 64,
        **({} if model else {"entrypoint": SCRIPT} if SCRIPT else {"configSource": "library"}),
    }
    values = {
        "platform": "a3ultra",
        "training": common | training,
        "workload.gpus": gpus,
        "workload.arguments": [*shape, "dataset.num_workers=1", *overrides],
        "workload.envs": [{"name": name, "value": value} for name, value in env.items()],
        "workload.max_workload_restarts": 0,
        "workload_launcher": launcher,
    }
    request = Request(name="real").with_values(values)
    return run_request(with_model(request, str(model)) if model else request, files / name, watcher)


def fine_tune(files, task, rate, name=None, data=None, **options):
    training = {
        "task": task,
        "steps": FINE_TUNE_STEPS,
        "learningRate": rate,
        "recompute": {"layers": 0},
        "weights": str(files / "model"),
        "data": data or {},
        "finetune": {"folder": str(files / (name or "shared"))},
        "checkpoint": {"interval": FINE_TUNE_STEPS, "async": False},
        "validation": {"interval": 4},
        "export": {"enabled": True},
    }
    if data:
        training["sequenceLength"] = 192
    return train(files, name or task, training, **options)


def tuned(files, task, rate, **options):
    """NVIDIA's script takes only models of the catalogue."""
    run = fine_tune(files, task, rate, model=None if SCRIPT else files / "model", **options)
    assert run.outcome.succeeded, run.console()
    return run


def pre_training(files, **training):
    return {
        "steps": PRE_TRAINING_STEPS,
        "data": {"paths": [str(files / "boats"), str(files / "barges.bin")], "tokenizer": str(files / "model")},
        "checkpoint": {"interval": 100},
        "validation": {"interval": 4},
        **training,
    }


def final_config(run):
    return yaml.safe_load((run.attempts[-1][0] / "files/config.yaml").read_text())


@pytest.fixture(scope="module")
def original(files):
    return Loaded(files / "model")


@pytest.fixture(scope="module")
def sft(files):
    return tuned(files, "sft", 1e-3, data={"chat": [str(files / "chat.jsonl")]})


@pytest.fixture(scope="module")
def lora(files, sft):
    return tuned(files, "lora", 5e-3)


@pytest.mark.parametrize("task", ["sft", "lora"])
def test_a_fine_tune_learns_and_validates(request, task):
    run = request.getfixturevalue(task)
    report = report_for(str(run.out))
    assert list(report.loss) == list(range(1, FINE_TUNE_STEPS + 1))
    assert list(report.validation_loss) == [4, 8]
    assert report.validation_loss[8] < report.validation_loss[4] < report.loss[1]


def test_import_then_export_gives_the_original_s_logits(sft, original):
    result = cli("export", sft.out, "--step", 0)
    assert result.code == 0, result.err
    assert torch.equal(Loaded(sft.out / "export-step-0").logits(), original.logits())


def test_megatron_scores_our_packs_as_transformers_scores_their_examples(sft, original):
    """Which holds only if it has the model's RoPE and tied head, and takes our masks as we meant them."""
    everything = original.chat_loss([json.loads(line)["messages"] for line in SEEN.splitlines()])
    assert report_for(str(sft.out)).loss[1] == pytest.approx(everything, rel=0.15)


def test_after_sft_on_chat_the_export_is_better_on_unseen_examples(sft, original):
    assert Loaded(sft.out / "export").chat_loss() < 0.7 * original.chat_loss()


def test_after_lora_past_the_end_of_squad_the_adapter_is_better_on_unseen_examples(lora, files, original):
    examples = next(files.glob("shared/data/*/training.jsonl")).read_text().splitlines()
    assert len(examples) < FINE_TUNE_STEPS * 2  # two fill a sequence
    prompts = {n: f"Context: Boat {n} has {n + 7} crates. Question: How many? Answer:" for n in range(30, 36)}
    unseen = [(prompt, f"{prompt} {n + 7} crates") for n, prompt in prompts.items()]
    assert (lora.out / "export/adapter_config.json").exists()
    assert Loaded(lora.out / "export").loss(unseen) < 0.8 * original.loss(unseen)


@pytest.mark.skipif(not SCRIPT, reason="needs a checkout in PILOTHOUSE_TEST_BRIDGE_SRC")
def test_a_merged_export_is_the_adapter_on_its_base(lora):
    result = cli("export", lora.out, "--merge", "--out", lora.out / "merged")
    assert result.code == 0, result.err
    merged, adapted = (Loaded(lora.out / name).logits() for name in ("merged", "export"))
    assert (merged - adapted).norm() < 0.03 * adapted.norm()


def test_sft_and_lora_share_one_import(sft, lora):
    first, second = (report_for(str(run.out)) for run in (sft, lora))
    assert [stage.outcome for stage in first.history.stages] == ["succeeded"] * 3
    assert [stage.outcome for stage in second.history.stages] == ["skipped", "succeeded", "succeeded"]


def test_a_config_and_raw_text_pre_train_to_a_model(files):
    config = json.loads((files / "model/config.json").read_text())
    config |= {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 6, "tie_word_embeddings": False}
    (files / "new.json").write_text(json.dumps(config))
    data = {"raw": [str(write_text(files / "text.jsonl"))], "tokenizer": str(files / "model")}
    training = {"tokens": "1K", "learningRate": 3e-3, "schedule": "wsd", "seed": 7, "data": data}
    training |= {"validation": {"interval": 0}, "checkpoint": {"interval": 100, "async": False}}
    run = train(files, "new", training | {"export": {"enabled": True}}, model=files / "new.json")
    assert run.outcome.succeeded, run.console()
    report = report_for(str(run.out))
    assert max(report.loss) == 16  # of 64 tokens
    trained = yaml.safe_load(next(run.out.glob("pods/workload-*/*/files/config.yaml")).read_text())
    assert (trained["rng"]["seed"], trained["scheduler"]["lr_decay_style"]) == (7, "WSD")
    loss = Loaded(run.out / "export").loss(("", text) for text in harbour_text(range(500, 510)))
    assert loss < 0.6 * report.loss[1]


def test_a_source_of_another_architecture_is_refused_before_it_is_imported(files):
    run = fine_tune(files, "sft", 1e-3, name="other-rope", without=["rotary_base"])
    assert run.exit_codes == [42]
    assert re.search(r"another architecture .* model\.rotary_base=100000, against 500000", run.outcome.reason)
    assert not list(files.glob("other-rope/weights/*/iter_*"))


class Evicts(Recorder):
    done = False

    def output(self, pod, lines):
        super().output(pod, lines)
        if re.search(rb"iteration +2/", lines) and not self.done:
            self.done = True
            pod.terminate()


@pytest.fixture(scope="module")
def evicted(files):
    """The second attempt has a lower learning rate, as after `pilothouse update`."""
    lower = '[[ $PILOTHOUSE_RESTART_ATTEMPT == 0 ]] || set -- "$@" optimizer.lr=5e-6\n'
    launcher = lower + (CHART / "launcher.sh").read_text()
    training = pre_training(files, learningRate=2e-5, numerics="safe")
    run = train(files, "evicted", training, gpus=2, watcher=Evicts(), launcher=launcher)
    assert run.outcome.succeeded, run.console()
    return run


def test_sigterm_saves_and_the_restart_resumes_from_that_step(evicted):
    assert evicted.exit_codes == [143, 0]
    report = report_for(str(evicted.out))
    first, second = report.history.attempts
    assert first.saved == {first.steps.numbers[-1]} == {second.resumed_from}
    assert list(report.loss) == list(range(1, PRE_TRAINING_STEPS + 1))
    assert "scheduled an async checkpoint save" in evicted.log(attempt=0)
    assert [each["recorded"] for each in cli("checkpoints", evicted.out, "--json").json] == [True, True]
    assert not evicted.leftovers


def test_a_changed_learning_rate_takes_effect_after_a_resume(evicted):
    report = report_for(str(evicted.out))
    rates, saved = report.to_json()["learning_rate"], report.history.attempts[1].resumed_from
    assert rates[str(saved + 1)] <= 5e-6 < rates[str(saved)]


def test_pre_training_validates_and_outlasts_a_small_blend_without_weights(evicted, files):
    tokens = sum((files / f"{name}.bin").stat().st_size // 2 for name in ("boats", "barges"))
    assert tokens < PRE_TRAINING_STEPS * 2 * 64
    losses = report_for(str(evicted.out)).to_json()["validation_loss"]
    assert list(losses) == ["4", "8"]
    assert losses["8"] < losses["4"]


def test_the_trainer_got_our_timeout_floor_and_numerics(evicted):
    config = final_config(evicted)
    assert config["dist"]["distributed_timeout_minutes"] == 46
    assert config["optimizer"]["min_lr"] == pytest.approx(5e-7)  # a tenth of the last attempt's rate
    assert config["ddp"]["grad_reduce_in_fp32"]
    assert "] warning: " not in re.sub(".*(numactl|tuner|the data repeats).*", "", evicted.log())


def test_starting_a_finished_run_again_succeeds_at_once(evicted, files):
    again = train(files, "evicted", pre_training(files, learningRate=2e-5), gpus=2)
    assert (again.outcome.succeeded, again.record("exit.json")["launcher_code"]) == (True, None)
    report = report_for(str(again.out))
    assert (report.status, report.steps.numbers[-1]) == ("succeeded", PRE_TRAINING_STEPS)


def test_a_rank_that_raises_exits_by_itself_with_loader_workers_on(files):
    training = pre_training(files, learningRate=1e30, validation={"interval": 1, "paths": [str(files / "ferries")]})
    run = train(files, "diverged", training | {"checkpoint": {"interval": 100, "async": False, "skipSteps": "1-2"}})
    ended = run.record("exit.json")
    assert (ended["failure"]["cause"], ended["launcher_code"]) == ("loss_not_finite", 1), run.console()
    report = report_for(str(run.out))
    assert (min(report.loss), min(report.validation_loss)) == (3, 3)
    assert (report.events[-1]["kind"], report.events[-1]["step"]) == ("loss_spike", max(report.loss) + 1)
    assert not run.leftovers


def in_megatrons_order(files, name, **validation):
    training = pre_training(files, validation={"interval": 4, **validation})
    training["data"]["order"] = "megatron"
    run = train(files, name, training)
    assert run.outcome.succeeded, run.console()
    assert list(report_for(str(run.out)).validation_loss) == [4, 8]
    return run


def test_megatrons_order_outlasts_a_small_blend_and_says_what_it_holds_out(files):
    run = in_megatrons_order(files, "megatron-held-out")
    assert "boats has only 12 documents, so 8.33% of each file is held out" in run.log()


def test_megatrons_order_validates_on_validation_paths(files):
    run = in_megatrons_order(files, "megatron-paths", paths=[str(files / "ferries")])
    assert final_config(run)["dataset"]["blend_per_split"][1][0] == [str(files / "ferries")]


def test_a_setting_that_bridge_undoes_stops_the_run_and_is_named(files):
    run = train(files, "undone", pre_training(files), "model.tp_comm_overlap=true")
    assert run.exit_codes == [42]
    assert "model.tp_comm_overlap=true (from workload.arguments) was changed to false" in run.outcome.reason
    assert "checks.settings=false" in run.outcome.reason
