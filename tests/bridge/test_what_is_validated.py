"""The real Megatron-Bridge's loss on each set and source, against transformers and against itself."""

import json

import pytest
import torch
from test_what_is_exported import FSDP_ON_CPUS
from tiny_runs import STILL, train, write_inputs
from validated import Reference, assert_figures, held_out, messages_of, write_sets

from pilothouse.report.build import report_for
from pilothouse_pod.data import chat
from support.saved_tensors import tensors
from support.small_model import harbour_text, write_text

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(1800)]
NO_EXPORT = {"training.export.enabled": False}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("validated"))
    write_text(folder / "code.jsonl", range(10**6, 10**6 + 600))
    return folder


def still(work, model, **validation):
    data = {"raw": [0.7, str(work / "text.jsonl"), 0.3, str(work / "code.jsonl")], "heldOut": 0.02}
    validation = {"interval": 2, "sets": write_sets(work)} | validation
    return STILL | {"weights": str(work / model), "data": data, "validation": validation}


def of_sources(work, reference):
    return {work / name: reference.of_texts(held_out(work / name, 0.02)) for name in ("text.jsonl", "code.jsonl")}


def test_the_same_weights_give_the_same_losses_in_any_layout_batch_and_phase(work):
    talks = [messages_of([(f"Berth {n}?", text)]) for n, text in enumerate(harbour_text(range(40)))]
    (work / "chat.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in talks))
    tuning = STILL | {"task": "lora", "data": {"chat": [str(work / "chat.jsonl")], "heldOut": 0.2}}
    changes = {
        "one": (1, {"steps": 4, "microBatchSize": 2}),
        "tp": (2, {"parallelism": {"tp": 2}, "globalBatchSize": 8, "data": {"raw": [str(work / "code.jsonl")]}}),
        "pp": (2, {"parallelism": {"pp": 2, "vp": 2}}),
        "cp": (2, {"parallelism": {"cp": 2}, "sequenceLength": 128}),
        "dp": (2, tuning),
    }
    phases = [
        {"name": name, "workload": {"gpus": gpus}, "training": {"steps": 2} | training}
        for name, (gpus, training) in changes.items()
    ]
    run = train(work / "layouts", work / "deep", still(work, "deep"), values={"phases": phases} | NO_EXPORT)
    report, reference = report_for(str(run.out)), Reference(work / "deep")
    sources = of_sources(work, reference)
    wanted = reference.of_the_sets() | sources
    for step in (2, 4, 6, 8, 10):
        assert_figures(report, step, wanted)
    own = reference.of_talks(each for each in talks if chat.draw_of(each) < 0.2 * 2**64)
    assert_figures(report, 12, wanted | {work / "chat.jsonl": own})
    assert all(losses[2] == losses[4] for name, losses in report.validation_sets.items() if 2 in losses)
    text, code = (report.validation_sets[str(name)] for name in sources)
    overall = [report.validation_loss[step] for step in (2, 6, 12)]
    assert overall == pytest.approx(
        [0.7 * text[2] + 0.3 * code[2], code[6], report.validation_sets[str(work / "chat.jsonl")][12]], rel=1e-5
    )


def test_a_model_with_experts_jitter_and_dropout_trains_as_it_does_without_validation(work):
    random = ("model.moe_input_jitter_eps=0.1", "model.hidden_dropout=0.1", "model.moe_aux_loss_coeff=0.5")
    training = still(work, "experts") | {"steps": 5, "learningRate": 3e-3, "parallelism": {"ep": 2}}
    run = train(work / "with", work / "experts", training | {"export": {"enabled": True}}, *random, gpus=2)
    plain = train(work / "without", work / "experts", training | {"validation": {"interval": 0}}, *random, gpus=2)
    ours, theirs = (tensors(each.out / "checkpoints/iter_0000005") for each in (run, plain))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
    reference = Reference(run.out / "export")
    assert_figures(report_for(str(run.out)), 5, reference.of_the_sets() | of_sources(work, reference), rel=0.005)


def test_megatrons_order_and_tokens_from_elsewhere_are_validated_alike(work):
    reference, training = Reference(work / "dense"), still(work, "dense") | {"steps": 2}
    text, code = str(work / "text.jsonl"), str(work / "code.jsonl")
    run = train(work / "megatron", work / "dense", training | {"data": {"raw": [text, code], "order": "megatron"}})
    # It holds out the last document of the smaller file, and the same share of the other.
    lasts = {text: harbour_text(range(1997, 2000)), code: harbour_text([10**6 + 599])}
    assert_figures(
        report_for(str(run.out)), 2, reference.of_the_sets() | {k: reference.of_texts(v) for k, v in lasts.items()}
    )

    made = json.loads(next(run.out.glob("pods/data-*/*/files/prepared.json")).read_text())
    first, second = (f"{made['folder']}/{part['name']}" for part in made["parts"])
    training["validation"] |= {"paths": [second]}
    run = train(work / "paths", work / "dense", training | {"data": {"paths": [first], "order": "megatron"}})
    wanted = {second: reference.of_texts(harbour_text(range(10**6, 10**6 + 600)))}
    assert_figures(report_for(str(run.out)), 2, reference.of_the_sets() | wanted, rel=0.003)


BROKEN = """
from pilothouse_pod.data import example_sets
example_sets.rows_of = lambda *_: 1 / 0
"""


def test_a_run_whose_validation_keeps_failing_goes_on_with_that_of_bridge(work):
    (work / "broken.py").write_text(BROKEN)
    options = {"patch": work / "broken.py", "values": {"workload.max_workload_restarts": 3}}
    run = train(work / "failing", work / "dense", still(work, "dense") | {"steps": 2}, **options)
    report = report_for(str(run.out))
    causes = [each.ending.failure and each.ending.failure.cause for each in report.history.attempts]
    assert causes == ["scoring_failed", "scoring_failed", None]
    assert list(report.validation_loss) == [2] and not report.validation_sets


ONLY_WHOLE_ROWS = """
from pilothouse_pod.data import example_sets
rows_of = example_sets.rows_of
example_sets.rows_of = lambda *given: rows_of(*given) if given[-1] == 64 else 1 / 0
"""


def test_shorter_rows_that_fail_cost_no_step_and_no_sources_loss(work):
    (work / "whole.py").write_text(ONLY_WHOLE_ROWS)
    options = {"patch": work / "whole.py", "values": {"workload.max_workload_restarts": 1} | NO_EXPORT}
    run = train(work / "whole", work / "dense", still(work, "dense") | {"steps": 2}, **options)
    report, reference = report_for(str(run.out)), Reference(work / "dense")
    first, second = report.history.attempts
    assert (first.ending.failure.cause, second.ending.failure) == ("scoring_failed", None)
    assert run.console().count("iteration        1/") == 1
    assert_figures(report, 2, reference.of_the_sets() | of_sources(work, reference))


def test_under_fsdp_the_losses_are_those_of_the_newest_weights(work):
    training = still(work, "dense") | {"steps": 4, "learningRate": 3e-3, "fsdp": True, "export": {"enabled": True}}
    run = train(work / "fsdp", work / "dense", training, *FSDP_ON_CPUS, variants="fsdp", gpus=2)
    reference = Reference(run.out / "export")
    assert_figures(report_for(str(run.out)), 4, reference.of_the_sets() | of_sources(work, reference))


STOPPED = """
import os, signal
from pilothouse_pod.data import example_sets
rows_of = example_sets.rows_of
example_sets.rows_of = lambda *given: (os.kill(os.getpid(), signal.SIGTERM), rows_of(*given))[1]
"""


def test_a_stop_does_not_wait_for_a_validation_that_is_longer_than_the_grace_period_allows(work):
    (work / "stopped.py").write_text(STOPPED)
    options = {
        "patch": work / "stopped.py",
        "values": {"checks.checkpoints": False},
    }  # so no rows are tried at the start
    run = train(work / "stopped", work / "dense", still(work, "dense") | {"steps": 3}, **options)
    first = report_for(str(run.out)).history.attempts[0]
    assert (first.saved, first.set_losses, first.validation_loss) == ({2}, (), {})


def tuning(work, task, records):
    (work / f"{task}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    data = {"chat": [str(work / f"{task}.jsonl")], "heldOut": 0.5}
    return still(work, "dense") | {"task": task, "steps": 4, "data": data}


def test_where_bridge_validates_a_fine_tune_it_reads_the_same_packs_each_time(work):
    (work / "graphs.py").write_text("from pilothouse_pod.engines.bridge import scoring\nscoring.is_recorded = bool")
    talks = [{"messages": messages_of([("Berth?", text)])} for text in harbour_text(range(60))]
    run = train(work / "packs", work / "dense", tuning(work, "sft", talks), patch=work / "graphs.py")
    report = report_for(str(run.out))
    assert report.validation_loss[2] == report.validation_loss[4] and not report.validation_sets
