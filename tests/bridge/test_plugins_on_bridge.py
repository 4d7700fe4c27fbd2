"""`training.plugin` and its examples on the real Megatron-Bridge."""

import itertools
import json
import math
import re
from pathlib import Path

import pytest
import test_real_training
import torch
from model_configs import REAL, tiny, written
from real_bridge import SCRIPT, installed
from test_what_is_learnt import batch_of, tuning
from tiny_runs import logged, packs_of, run_of, train, write_inputs

from pilothouse.local import container
from pilothouse.rehearsal import made_up
from pilothouse.report.build import report_for
from pilothouse_pod.records.accepted import ACCEPTED_FILE
from pilothouse_pod.records.export_record import RECORD
from pilothouse_pod.records.log_lines import incidents_in
from pilothouse_pod.records.proof import read_proof
from pilothouse_pod.records.whole_file import write_whole
from support import ROOT
from support.commands import cli
from support.launchers import Recorder
from support.small_model import TOKENS, Loaded
from support.trackers import tensorboard

pytestmark = pytest.mark.timeout(900)
thorough = pytest.mark.thorough
Z_LOSS, METRIC = ((ROOT / f"examples/plugins/{name}.py").read_text() for name in ("z_loss", "logged_metric"))
MOCK = {"data": {"allowMock": True}, "export": {"enabled": False}, "finetune": {}}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("plugins"))


def line_of(text, words):
    return next(number for number, line in enumerate(text.splitlines(), 1) if words in line)


def attempts_causes(report):
    return [each.ending.failure and each.ending.failure.cause for each in report.history.attempts]


FAILS = """
password = "hunter2-of-the-plugin"

def configure(config):
    config.optimizer.lr = config.optimizer.min_lr = 0.0123
    config.optimizer.weight_decay = 0.25
    config.model.register_pre_wrap_hook(lambda chunks: log("chunks", len(chunks)) or chunks)

class Fails(Callback):
    def on_train_step_end(self, context):
        token = context.state.train_state.step + 1
        log("lm loss", -token)
        log("decay", max(group["weight_decay"] for group in context.optimizer.param_groups))
        if token == 4:
            raise RuntimeError(f"CUDA error: uncorrectable ECC error encountered, says {password}")

callbacks.append(Fails())
"""


def test_all_three_hooks_act_and_an_error_names_its_line(tmp_path):
    plugin, config = Z_LOSS + METRIC + FAILS, written(tmp_path / "model", tiny("llama", vocab_size=TOKENS))
    training = MOCK | {"steps": 6, "plugin": plugin, "warmupSteps": 0, "checkpoint": {"interval": 2, "async": False}}
    run = train(tmp_path / "run", config, training, succeeds=False)
    report = report_for(str(run.out))
    assert report.learning_rate == dict.fromkeys((1, 2, 3), 0.0123)
    assert report.metrics["lm loss"] == {1: -1, 2: -2, 3: -3} and min(report.loss.values()) > 1
    assert (report.metrics["chunks"], report.metrics["decay"][3]) == ({1: 1}, 0.25)
    # At random weights the logits are near 0, so log Z is near the loss.
    assert report.metrics["output z loss"][1] == pytest.approx(1e-4 * report.loss[1] ** 2, rel=0.05)
    assert [0.97 < value < 1.03 for value in report.metrics["final norm rms"].values()] == [True] * 3
    proof = read_proof(run.out / "checkpoints/iter_0000002")
    assert proof.losses and not (proof.plugin or proof.hooked)

    place, found = f"plugin.py, line {line_of(plugin, 'raise RuntimeError')},", cli("diagnose", run.out, "--json")
    failure = report.history.failure
    assert (failure.cause, failure.rank) == ("plugin_error", 0) and place in failure.summary
    assert found.json["cause"] == "plugin_error" and place in found.out
    assert (run.out / "plugin.py").read_text() == plugin.replace("hunter2-of-the-plugin", "[redacted]")
    assert not [path for path in run.out.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


GRADIENTS = """
from megatron.core import parallel_state

def configure(config):  # so that each rank has whole gradients
    config.optimizer.clip_grad = 1e9
    config.optimizer.use_distributed_optimizer = config.ddp.use_distributed_optimizer = False
    config.optimizer.overlap_param_gather = config.ddp.overlap_param_gather = False

class Gradients(Callback):
    def on_train_step_end(self, context):
        for name, weight in context.model[0].named_parameters():
            part = name.split(".")[-2]
            if part in ("output_layer", "word_embeddings") and not parallel_state.get_data_parallel_rank(True):
                where = f"{part}-{context.state.train_state.step + 1}-{parallel_state.get_tensor_model_parallel_rank()}"
                torch.save(weight.main_grad.clone(), f"{context.state.cfg.checkpoint.save}-{where}.pt")

callbacks.append(Gradients())
"""


def z_loss_by_transformers(folder, packs, coefficient):
    """The two mean losses over the scored tokens, and the model with the gradient of their sum."""
    model, logits, labels = Loaded(folder).model.requires_grad_(True), [], []
    for pack in packs:
        for start, end in itertools.pairwise([*pack["seq_start_id"], len(pack["input_ids"])]):
            tokens, scored = (
                torch.tensor(pack["input_ids"][start:end]),
                torch.tensor(pack["loss_mask"][start : end - 1]),
            )
            logits.append(model(input_ids=tokens[None, :-1]).logits[0][scored])
            labels.append(tokens[1:][scored])
    lm_loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(labels))
    z_loss = coefficient * torch.cat(logits).logsumexp(-1).square().mean()
    (lm_loss + z_loss).backward()
    return lm_loss.item(), z_loss.item(), model


@thorough
@pytest.mark.parametrize(
    ("name", "parallelism"),
    [
        ("dense", {}),
        ("dense", {"tp": 2, "sequence": False}),
        ("dense", {"pp": 2}),
        ("dense", {"cp": 2}),
        ("experts", {"ep": 2}),
    ],
    ids=["dp", "tp", "pp", "cp", "ep"],
)
def test_the_z_loss_and_its_gradient_are_those_of_transformers(work, request, name, parallelism):
    plugin = Z_LOSS.replace("COEFFICIENT = 1e-4", "COEFFICIENT = 0.5") + METRIC + GRADIENTS
    training = tuning(work, steps=2, parallelism=parallelism, plugin=plugin, export={"enabled": False})
    run = train(work / request.node.callspec.id, work / name, training | {"tensorboard": True}, gpus=2)
    report, shown = report_for(str(run.out)), tensorboard(run.out / "tensorboard")["."]
    for figure in ("output z loss", "final norm rms"):
        assert dict(shown[figure]) == pytest.approx(report.metrics[figure], rel=1e-5)
    for step in (1, 2):
        packs = batch_of(run, step, packs_of(run))
        lm_loss, z_loss, model = z_loss_by_transformers(work / name, packs, 0.5)
        assert report.loss[step] == pytest.approx(lm_loss, rel=0.002)
        assert report.metrics["output z loss"][step] == pytest.approx(z_loss, rel=0.002)
        norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()
        assert logged(run, "grad norm")[step] == pytest.approx(norm, rel=0.015)
        without = z_loss_by_transformers(work / name, packs, 0)[2]
        for ours, theirs in (("output_layer", "lm_head"), ("word_embeddings", "model.embed_tokens")):
            found = torch.cat([torch.load(path) for path in sorted(run.out.glob(f"checkpoints-{ours}-{step}-*.pt"))])
            wanted, plain = (each.get_submodule(theirs).weight.grad for each in (model, without))
            own, wanted_own = (found[:TOKENS] - plain).flatten(), (wanted - plain).flatten()  # the z-loss's part
            # In bf16 some tokens choose other experts, which moves transformers' own gradient by 16%.
            assert (own - wanted_own).norm() < (0.2 if name == "experts" else 0.03) * wanted_own.norm()
            # Rounding has no direction, so this shows a wrong scale more sharply.
            assert own @ wanted_own / wanted_own.square().sum() == pytest.approx(1, abs=0.015)
        rms = model.model.norm.weight.square().mean().sqrt().item()
        assert report.metrics["final norm rms"][step] == pytest.approx(rms, rel=0.005)


HOOKED = """
import os
from megatron.bridge.training.callbacks import Callback
from megatron.core.utils import unwrap_model

class Sharpens(Callback):
    def on_train_start(self, context):
        unwrap_model(context.model[0]).output_layer.register_forward_hook(lambda _, __, out: (4 * out[0], None))

    def on_train_step_end(self, context):
        if context.state.train_state.step == 2 and os.environ["PILOTHOUSE_RESTART_ATTEMPT"] == "0":
            os.kill(os.getpid(), 9)

callbacks = [Sharpens()]
"""


@thorough
def test_a_hook_in_the_model_raises_no_alarm_on_a_resume_and_the_export_says_that_it_lacks_it(work):
    (work / "mount").mkdir()
    (work / "mount/mine.py").write_text(HOOKED)
    more = {
        "plugin": f"import sys\nsys.path.append({str(work / 'mount')!r})\nfrom mine import callbacks\n",
        "export": {"enabled": True},
    }
    run = run_of(work, "hooked", "dense", 4, interval=2, more=more, values={"workload.max_workload_restarts": 1})
    report = report_for(str(run.out))
    assert attempts_causes(report) == ["rank_killed", None]
    assert not [event for event in report.events if event["kind"].startswith("checkpoint_")]
    assert [each["verified"] for each in cli("checkpoints", run.out, "--json").json if each["step"] == 2] == [True]
    record = json.loads((run.out / "export" / RECORD).read_text())
    assert record["agreement"] == "doubtful"
    assert record["export_loss"] == pytest.approx(record["trainer_loss"], rel=0.01)
    assert record["settings"]["plugin"] == report.run.plugin


PATCHED = """
from megatron.core.models.gpt import GPTModel

GPTModel._scale_logits = lambda model, logits: 4 * logits
callbacks = []
"""


@thorough
def test_code_that_is_built_into_the_model_only_warns_at_the_start_and_at_the_export(work):
    run = run_of(work, "patched", "dense", 2, more={"plugin": PATCHED, "export": {"enabled": True}})
    record = json.loads((run.out / "export" / RECORD).read_text())
    assert record["agreement"] == "doubtful" and abs(record["trainer_loss"] / record["export_loss"] - 1) > 0.1


DOUBLED = """
from pilothouse_plugin import default_step

def forward_step(state, data_iterator, model):
    output, loss_function = default_step(state, data_iterator, model)
    return output, lambda losses: loss_function(2 * losses)
"""


@thorough
def test_validation_keeps_the_usual_step_and_documents_stay_masked(work):
    still = {"learningRate": 1e-12, "minLearningRate": 0, "validation": {"interval": 2, "batches": 1}}
    still |= {"data": {"raw": [str(work / "text.jsonl")], "maskDocuments": True}, "export": {"enabled": False}}
    plain, doubled = (
        report_for(str(run_of(work, name, "dense", 2, more=still | {"plugin": plugin}).out))
        for name, plugin in (("plain", None), ("doubled", DOUBLED))
    )
    assert doubled.loss == pytest.approx({step: 2 * loss for step, loss in plain.loss.items()}, rel=1e-5)
    assert doubled.validation_loss == plain.validation_loss != {}


NOT_TRAINING = """
passes = []

def configure(config):
    config.model.register_pre_wrap_hook(lambda chunks: chunks[0].register_forward_hook(check) and chunks)

def check(module, inputs, output):
    passes.append(module.training)
    assert module.training or sum(passes) < FROM, "CUDA error: uncorrectable ECC error encountered"
"""


@thorough
@pytest.mark.parametrize(("first", "steps"), [(0, 0), (1, 6)], ids=["a proof", "validation"])
def test_an_error_of_a_hook_in_a_pass_of_ours_is_the_plugins(work, first, steps):
    more = {"plugin": NOT_TRAINING.replace("FROM", str(first)), "export": {"enabled": False}}
    run = run_of(work, f"checked-{first}", "dense", 7, interval=100, more=more, succeeds=False)
    report = report_for(str(run.out))
    assert (report.history.failure.cause, len(report.loss)) == ("plugin_error", steps)
    assert f"line {line_of(NOT_TRAINING, 'assert')}," in report.history.failure.summary


ON_ONE_RANK = """
import os
import torch
from megatron.bridge.training.callbacks import Callback
from pilothouse_plugin import log

class Fails(Callback):
    def on_train_step_end(self, context):
        rank = torch.distributed.get_rank()
        log("rank", rank)
        log(f"only on {rank}", 10 + rank)
        if context.state.train_state.step == 24:
            if rank == 1 and os.environ["PILOTHOUSE_RESTART_ATTEMPT"] == "0":
                os.kill(os.getpid(), 9)
            if rank == 1:
                raise RuntimeError("NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus")
            torch.distributed.barrier()

callbacks = [Fails()]
"""


@thorough
def test_an_error_on_one_rank_late_in_the_run_is_tried_again_and_then_ends_it(tmp_path):
    config = written(tmp_path / "model", tiny("llama", vocab_size=TOKENS))
    training = MOCK | {"steps": 30, "plugin": ON_ONE_RANK, "checkpoint": {"interval": 22, "async": False}}
    values = {"workload.max_workload_restarts": None, "resilience.maxAttemptsWithoutProgress": 1}
    run = train(tmp_path / "run", config, training, gpus=2, succeeds=False, values=values)
    report = report_for(str(run.out))
    assert attempts_causes(report) == ["rank_killed", "plugin_error", "no_progress"]
    assert f"plugin.py, line {line_of(ON_ONE_RANK, 'raise')}" in report.history.failure.summary
    assert "plugin_error" not in report.history.failure.evidence  # which lists the nodes that failed
    assert "node_fails_repeatedly" not in cli("diagnose", run.out, "--json").out
    assert {name: report.metrics[name][9] for name in ("rank", "only on 0", "only on 1")} == {
        "rank": 0.5,
        "only on 0": 10,
        "only on 1": 11,
    }


VERSION = """
import time
from megatron.bridge.training.callbacks import Callback
from pilothouse_plugin import log

class Tells(Callback):
    def on_train_step_end(self, context):
        log("version", {number})
        {then}

callbacks = [Tells()]
"""


class Upgrades(Recorder):
    """Acts for `helm upgrade` and the kubelet: whenever the first plugin trains, the pod's mount gets the next."""

    def __init__(self, *plugins):
        super().__init__()
        self.plugins, self.number, self.build, self.is_due = plugins, 0, container.build, False

    def build_pod(self, *arguments):
        built = self.build(*arguments)
        self.file, self.is_due = Path(built.env["PILOTHOUSE_ALLOCATION_FILE"]), True
        self.mount()
        return built

    def mount(self):
        allocation = json.loads(self.file.read_text())
        allocation["plugin"] = self.plugins[self.number]
        allocation["run"]["revision"] = allocation["settings"]["plugin"] = f"number{self.number}"
        write_whole(self.file, json.dumps(allocation).encode())

    def output(self, pod, lines):
        super().output(pod, lines)
        if self.is_due and b"version:  1.0" in lines:
            self.number, self.is_due = self.number + 1, False
            self.mount()


@thorough
def test_a_live_run_takes_a_new_plugin_and_goes_back_from_one_that_fails(tmp_path, monkeypatch):
    first, last = VERSION.format(number=1, then="time.sleep(1)"), VERSION.format(number=3, then="")
    broken = VERSION.format(number=2, then="raise KeyError('loss')")
    misspelt = "def configure(config):\n    config.optimizer.clip_grads = 2\n"
    watcher = Upgrades(first, broken, misspelt, last)
    monkeypatch.setattr(container, "build", watcher.build_pod)
    config = written(tmp_path / "model", tiny("llama", vocab_size=TOKENS))
    values = {"workload.max_workload_restarts": None}
    run = train(tmp_path / "run", config, MOCK | {"steps": 40, "plugin": first}, values=values, watcher=watcher)
    report = report_for(str(run.out))
    assert attempts_causes(report) == [None, "plugin_error", None, "bad_configuration", None, None]
    versions = report.metrics["version"]
    assert list(versions) == list(range(1, 41)) and [key for key, _ in itertools.groupby(versions.values())] == [1, 3]
    refusals = [
        each.text for at in (2, 4) for each in incidents_in(run.log(attempt=at).encode()) if "refused" in each.kind
    ]
    assert f"plugin.py, line {line_of(broken, 'raise')}" in refusals[0] and "clip_grads" in refusals[1]
    assert json.loads((run.out / "checkpoints" / ACCEPTED_FILE).read_text())["allocation"]["plugin"] == last
    assert (run.out / "plugin.py").read_text() == last


@thorough
@pytest.mark.parametrize(
    ("change", "cause", "named"),
    [
        ("config.train.global_batch_size = 8", "plugin_error", "training.globalBatchSize"),
        ("config.rng.seed = 9; config.optimizer.clip_grads = 2", "bad_configuration", "training.seed.*is clip_grad"),
        ("config.model.params_dtype = 'float16'", "bad_configuration", "from training.plugin.*mixed_precision"),
    ],
    ids=["a size", "asked for and misspelt", "undone by Bridge"],
)
def test_no_setting_is_lost_to_configure_or_by_it(tmp_path, change, cause, named):
    config = written(tmp_path / "model", tiny("llama", vocab_size=TOKENS))
    training = MOCK | {"steps": 2, "seed": 1, "plugin": f"def configure(config):\n    {change}\n"}
    failure = report_for(str(train(tmp_path / "run", config, training, succeeds=False).out)).history.failure
    assert (failure.cause, failure.kind) == (cause, "fatal") and re.search(named, failure.evidence)


@thorough
@pytest.mark.skipif(not SCRIPT, reason="PILOTHOUSE_TEST_BRIDGE_SRC names no checkout")
def test_it_works_from_nvidias_script(tmp_path):
    plugin = Z_LOSS + METRIC + "def configure(config):\n    config.optimizer.lr = config.optimizer.min_lr = 0.0123\n"
    training = {"mode": "benchmark", "steps": 2, "warmupSteps": 0, "plugin": plugin}
    run = test_real_training.train(tmp_path, "run", training, without=["vocab_size"])
    assert run.outcome.succeeded, run.console()
    report = report_for(str(run.out))
    assert (report.run.config_source, report.learning_rate) == ("script", {1: 0.0123, 2: 0.0123})
    assert list(report.metrics["output z loss"]) == list(report.metrics["final norm rms"]) == [1, 2]


@thorough
def test_in_dpo_the_default_step_is_dpos(work):
    installed("newer-bridge")
    (work / "pairs.jsonl").write_text("\n".join(map(json.dumps, made_up.pairs())))
    plugin = DOUBLED.replace("loss_function(2 * losses)", "log('rows', len(losses)) or loss_function(losses)") + METRIC
    training = {"task": "dpo", "steps": 1, "globalBatchSize": 4, "sequenceLength": 256, "export": {"enabled": False}}
    training |= {"plugin": plugin, "data": {"chat": [str(work / "pairs.jsonl")], "heldOut": 0}}
    report = report_for(str(train(work / "dpo", work / "dense", training, values={"workload.envs": []}).out))
    assert report.loss == {1: pytest.approx(math.log(2))}
    assert (report.metrics["rows"], report.metrics["final norm rms"].keys()) == ({1: 2}, {1})


@thorough
def test_a_rehearsal_runs_it_and_a_branch_and_a_rerun_keep_it(work):
    file, out = work / "mine.py", work / "rehearsal"
    file.write_text(Z_LOSS + "def configure(config):\n    config.optimizer.lr = 0.02\n", "utf-8-sig", newline="\r\n")
    data = f"training.data.raw={{{work}/text.jsonl}},training.data.tokenizer={work}/tokenizer"
    config = written(work / "real", REAL["Qwen2.5-72B"] | {"vocab_size": TOKENS})
    given = ("--model", config, "--set", data, "--set-file", f"training.plugin={file}")
    result = cli("rehearse", "own-pretrain", *given, "--out", out, "--json")
    assert result.json["passed"], result.out
    report = report_for(str(out))
    assert max(report.learning_rate.values()) == 0.02 and len(report.metrics["output z loss"]) == 8
    lasting = "training.steps=1,training.export.enabled=false,workload.envs[0].value=99"  # the step of its kill
    for command, *flags in (("branch", "--step", 4), ("rerun", "--set", "training.warmupSteps=0")):
        result = cli(command, out, *flags, "--set", lasting, "--out", work / command)
        assert result.code == 0, result.err
        assert len(report_for(str(work / command)).metrics["output z loss"]) == 1
        assert (work / command / "plugin.py").read_text() == file.read_text("utf-8-sig")
