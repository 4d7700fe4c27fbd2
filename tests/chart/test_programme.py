"""What the chart and `resolve()` make of phases."""

import itertools
import random

import pytest
import yaml

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.values.rendering import Rendered, render, render_all
from pilothouse_pod.spec.curve import rate_at

BASE = yaml.safe_load("""
training: {mode: train, model: llama3_8b, precision: bf16, sequenceLength: 4096, data: {raw: [/text/web]}}
workload: {gpus: 64}
volumes: {mounts: ["gs://text:/text"]}
artifacts: {bucket: logs}
""")
CHAT = "task: sft, data: {chat: [/text/chat]}"


def request(phases, *sets):
    return Request(name="p").with_values(BASE | {"phases": yaml.safe_load(phases)}).with_set(*sets)


def runs(phases, *sets):
    return [each.run for each in render_all(request(phases, *sets))]


def rates(run, count=20):
    steps = sorted({run.origin.step + 1 + (run.own_steps - 1) * n // count for n in range(count + 1)})
    return {step: rate_at(run, step) for step in steps}


@pytest.mark.parametrize("seed", range(4))
def test_a_split_run_has_the_default_batch_and_the_rates_of_the_whole(seed):
    rng = random.Random(seed)
    sets = [("training.schedule=null",), ("training.schedule=wsd",), ("training.decay=0.4",), ("training.decay=30B",)][
        seed
    ]
    cuts = [0, *sorted(rng.sample(range(1, 2000), 3)), 2000]
    lengths = [(last - first) * 2**25 for first, last in itertools.pairwise(cuts)]
    parts = runs(str([{"name": f"p{n}", "training": {"tokens": each}} for n, each in enumerate(lengths)]), *sets)
    (whole,) = runs("null", f"training.tokens={sum(lengths)}", *sets)

    assert {run.global_batch_size for run in parts} == {whole.global_batch_size}
    assert [run.origin.step for run in parts[1:]] + [whole.steps] == [run.steps for run in parts]
    for run in parts:
        assert rates(run) == {step: rate_at(whole, step) for step in rates(run)}


def test_the_rate_holds_until_the_phase_that_decays_and_follows_a_larger_batch():
    main, large, anneal, tail = runs(
        """
        - {name: main, training: {tokens: 100B, globalBatchSize: 512}}
        - {name: large, training: {tokens: 100B, globalBatchSize: 2048}}
        - {name: anneal, training: {tokens: 20B, decay: 1}}
        - {name: tail, training: {tokens: 1B, sequenceLength: 8192}}
        """,
        "training.learningRate=1e-4",
    )
    assert (rate_at(main, main.steps), *set(rates(large).values())) == pytest.approx((1e-4, 2e-4))
    assert (rate_at(anneal, large.steps + 1), rate_at(anneal, anneal.steps + 1)) == pytest.approx((2e-4, 2e-5))
    assert list(set(rates(tail).values())) == pytest.approx([2e-5])
    assert (anneal.global_batch_size, tail.global_batch_size) == (2048, 1024)


def test_each_phase_starts_from_its_parents_folder_with_its_model_and_only_the_ends_are_exported():
    main, long, trial, chat = runs(
        f"""
        - {{name: main, training: {{tokens: 10B}}}}
        - name: long
          inherit: weights
          workload: {{gpus: 32, arguments: [model.rotary_percent=0.5]}}
          training: {{tokens: 1B, rope: {{base: 5000000}}, data: {{raw: [/text/books], tokenizer: /text/tok}}}}
        - {{name: trial, from: main, training: {{tokens: 1B, decay: 1}}}}
        - {{name: chat, from: long, training: {{{CHAT}}}}}
        """,
        "training.weights=org/base,workload.arguments={dataset.num_workers=2}",
    )
    assert [[stage.name for stage in run.stages] for run in (main, long, trial, chat)] == [
        ["import", "data", "workload"],
        ["data", "workload"],
        ["data", "workload", "export"],
        ["data", "train", "export"],
    ]
    assert long.checkpoint.pretrained == trial.checkpoint.load_from == "/artifacts/p/phases/main/checkpoints"
    assert (trial.export.folder, chat.export.folder) == ("/artifacts/p/phases/trial/export", "/artifacts/p/export")
    assert (chat.checkpoint.pretrained, chat.rope, chat.arguments) == (
        long.checkpoint.folder,
        long.rope,
        long.arguments,
    )
    assert (chat.gpus, chat.data.raw, chat.data.tokenizer, trial.data.tokenizer) == (64, (), "/text/tok", "org/base")
    assert long.arguments == ("dataset.num_workers=2", "model.rotary_percent=0.5")
    assert {run.finetune.folder for run in (main, long, trial, chat)} == {"/artifacts/p/prepared"}


def test_a_phase_that_names_no_data_reads_its_parents_and_a_null_unsets_the_top_levels_value():
    _, more = runs(
        "[{name: a, training: {steps: 9, data: {raw: [/text/a]}}}, {name: b, training: {steps: 9, seed: null}}]",
        "training.data.raw=null,training.seed=7",
    )
    assert (more.data.raw, more.seed) == (("/text/a",), None)


def test_a_fine_tune_does_not_take_the_floor_warm_up_and_decay_of_pre_training():
    sets = "training.minLearningRate=3e-5,training.warmupSteps=2000,training.decay=100B"
    phases = f"[{{name: a, training: {{tokens: 1T}}}}, {{name: b, training: {{steps: 500, {CHAT}}}}}]"
    assert runs(phases, sets)[1].curve == runs(phases)[1].curve


def test_a_later_phases_data_stage_accepts_it_without_knowing_its_parent():
    phases = "[{name: a, training: {tokens: 1T}}, {name: b, training: {tokens: 50B}}]"
    _, last = render_all(request(phases, "training.decay=100B"))
    assert not Rendered(last.text).run.refusals


def test_a_first_phase_counts_from_the_checkpoint_that_it_loads():
    (run,) = runs(f"[{A}]", "training.checkpoint.loadFrom=/text/other/iter_0005000")
    assert (run.origin.step, run.steps) == (5000, 5100)


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_a_phase_begins_at_its_own_rate(schedule):
    phases = "[{name: a, training: {tokens: 1T}}, {name: b, training: {tokens: 10B, learningRate: 1.0e-4}}]"
    first, second = runs(phases, f"training.schedule={schedule}")
    assert (rate_at(second, first.steps + 1), rate_at(second, second.steps + 1)) == pytest.approx((1e-4, 1e-5))


def test_wsd_holds_until_a_phase_of_another_shape_and_lengths_in_both_units_make_the_batch():
    phases = "[{name: a, training: {steps: 500000}}, {name: b, training: {tokens: 1B, schedule: linear}}]"
    first, second = runs(phases, "training.schedule=wsd,workload.gpus=8")
    assert rate_at(first, first.steps) == rate_at(second, first.steps + 1) == first.learning_rate
    assert first.global_batch_size == runs("null", "training.steps=500000,workload.gpus=8")[0].global_batch_size


def test_steps_may_follow_epochs_of_data_that_is_not_yet_prepared():
    _, second = runs(f"[{{name: a, training: {{epochs: 1, {CHAT}}}}}, {{name: b, training: {{steps: 50, {CHAT}}}}}]")
    assert second.own_steps == 50


def test_the_phases_after_dpo_get_the_image_that_can_read_its_checkpoint():
    layout = "parallelism: {tp: 2, pp: 1}"
    pairs = f"{{name: b, training: {{task: dpo, {layout}, data: {{chat: [/text/pairs]}}}}}}"
    first, *later = runs(f"[{A}, {pairs}, {{name: c, training: {{{CHAT}}}}}, {{name: d, training: {{steps: 9}}}}]")
    assert len({run.image for run in later} - {first.image}) == len({run.image for run in later}) == 1


def test_a_secret_of_one_phase_is_in_no_config_map():
    token = "hf_" + "aB3" * 12
    phases = f"[{{name: a}}, {{name: b, workload: {{envs: [{{name: MY_TOKEN, value: {token}}}]}}}}]"
    first, second = render_all(request(phases, "training.steps=9"))
    assert token not in first.text + second.text
    reused = "{envs: [{name: DB_PASSWORD, value: hunter2hunter2}, {name: DB, value: me hunter2hunter2}]}"
    assert "hunter2" not in render_all(request(f"[{A}, {{name: b, workload: {reused}}}]", "training.steps=9"))[0].text
    assert token in second.secrets["p-b-tokens"].values()


A = "{name: a, training: {steps: 100}}"


@pytest.mark.parametrize(
    ("phases", "named"),
    [
        ("[{training: {steps: 9}}]", r"phases\[0\] has the name"),
        (f"[{A}, {A}]", r"phases\[1\] has the name a"),
        (f"[{A}, {{name: a-data}}]", "a-data"),
        (f"[{A}, {{name: b, from: c}}]", "from=c"),
        ("[{name: a, inherit: weights}]", "inherit=weights"),
        (f"[{A}, {{name: b}}]", "phase b.*training.tokens"),
        (f"[{A}, {{name: b, training: {{stepz: 1}}}}]", "stepz"),
        (f"[{A}, {{name: b, training: {{steps: 9, model: llama3_70b}}}}]", "phase b: training.model"),
        (f"[{A}, {{name: b, training: {{steps: 9, weights: org/other}}}}]", "phase b.*`from`"),
        (f"[{A}, {{name: b, training: {{steps: 9, warmupSteps: 5}}}}]", "phase b: training.warmupSteps=5"),
        (f"[{A}, {{name: b, workload: {{gpus: 30}}, training: {{steps: 9}}}}]", "phase b: workload.gpus=30"),
        (f"[{A}, {{name: b, workload: {{arguments: [model.num_layers=16]}}, training: {{steps: 9}}}}]", "b.*layers=16"),
        (f"[{A}, {{name: b, training: {{steps: 9, decay: 2000}}}}]", "decay=2000 counts tokens"),
        (f"[{A}, {{name: b, training: {{steps: 9, epochs: 1}}}}]", "phase b.*both give"),
        (
            f"[{A}, {{name: b, training: {{steps: 9, checkpoint: {{folder: /artifacts/p/phases/a/checkpoints}}}}}}]",
            "also that of a",
        ),
        (f"[{A}, {{name: b, inherit: optimizer, training: {{{CHAT}}}}}]", "phase b: inherit=optimizer"),
        (f"[{A}, {{name: b, training: {{steps: 9, decay: 9B}}}}]", "decay=9B is longer than the phase b"),
        (f"[{A}, {{name: b, training: {{steps: 9, decay: soon}}}}]", "phase b: training.decay=soon"),
        (
            "[{name: a, training: {steps: 9, decay: 1}}, {name: b, training: {steps: 9, decay: 0.5}}]",
            "give b `decay: 1`",
        ),
        (
            "[{name: a, training: {steps: 9, decay: 1, minLearningRate: 0}}, {name: b, training: {steps: 9}}]",
            "phase b.*rate of 0",
        ),
        (f"[{{name: a, training: {{{CHAT}}}}}, {{name: b, training: {{{CHAT}}}}}]", "phase b.*training.steps"),
        (
            f"[{{name: a, training: {{task: lora, data: {{chat: [/text/a]}}}}}}, {{name: b, training: {{{CHAT}}}}}]",
            "phase b.*adapter",
        ),
        (str([{"name": f"p{n}"} for n in range(17)]), "limit is 16"),
    ],
)
def test_a_mistake_in_any_phase_is_refused_by_its_name(phases, named):
    with pytest.raises(InputError, match=named):
        runs(phases)


def test_what_takes_one_run_refuses_a_programme():
    with pytest.raises(InputError, match="phases"):
        render(request(f"[{A}]"))
