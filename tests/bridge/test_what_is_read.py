"""What the real Megatron-Bridge reads from a stream: the batches that reach its model, against the user's files."""

import itertools
import json
import shutil
from collections import Counter

import pytest
import torch
from tiny_runs import RECORDER, STILL, logged, losses, seen, train, write_inputs

from pilothouse.data_review.documents import documents_of
from pilothouse.report.build import report_for
from pilothouse_pod.data import example_sets
from pilothouse_pod.data.raw import draw_of
from support.commands import cli
from support.small_model import Loaded

pytestmark = pytest.mark.timeout(900)
thorough = pytest.mark.thorough
ASKED = {"checkpoint": {"interval": 1000, "async": False, "changeId": "asked"}}
END = "<|endoftext|>"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("read"))
    (folder / "recorder.py").write_text(RECORDER)
    return folder


@pytest.fixture(scope="module")
def tokenizer(work):
    return Loaded(work / "dense").tokenizer


def write(path, name, count):
    """Texts of 5 to 25 tokens, each different."""
    path.parent.mkdir(parents=True, exist_ok=True)
    texts = [f"{name} {n}:" + " the tide" * (n % 7) + "." for n in range(count)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def run_on(work, name, steps, data, *overrides, model="dense", gpus=1, **more):
    training = STILL | {"steps": steps, "weights": str(work / model), "data": data} | more
    return train(work / name, work / model, training, *overrides, gpus=gpus, patch=work / "recorder.py")


def texts_in(tokenizer, steps):
    """The whole documents of a run on one source."""
    return tokenizer.decode([token for rows in steps.values() for row, _ in rows for token in row]).split(END)[:-1]


def said(run):
    return "".join(path.read_text() for path in run.out.glob("pods/*/*/log-*.txt"))


def listed(run, step):
    return documents_of(str(run.out), step, pytest.fail)


def by_transformers(folder, rows, separator=None):
    """The mean loss and its gradient's norm. With a separator, each document is given to the model alone."""
    model, total = Loaded(folder).model.requires_grad_(True), 0
    for tokens, labels in rows:
        edges = sorted({0, len(tokens), *(n + 1 for n, token in enumerate(tokens) if token == separator)})
        for start, end in itertools.pairwise(edges):
            logits = model(input_ids=torch.tensor([tokens[start:end]])).logits[0]
            total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels[start:end]), reduction="sum")
    mean = total / sum(len(tokens) for tokens, _ in rows)
    mean.backward()
    return mean.item(), torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()


def assert_as_listed(run, tokenizer):
    """`pilothouse data` names the records whose tokens reached the model."""
    compared = 0
    for step, rows in seen(run).items():
        found = listed(run, step)
        for each in found:
            with open(each.file) as file:
                assert json.loads(file.readlines()[each.record - 1])["text"] == each.text
        assert sum(each.tokens for each in found) == sum(len(row) for row, _ in rows)
        whole = [text for row, _ in rows for text in tokenizer.decode(row).split(END)[1:-1]]
        assert Counter(whole) <= Counter(each.text for each in found)
        compared += len(whole)
    assert compared > 2 * len(seen(run))


def test_a_blend_is_read_as_listed_and_reported_and_validates_on_what_it_never_trains_on(work, tokenizer):
    texts = write(work / "blend/a.jsonl", "Berth", 80), write(work / "blend/b.jsonl", "Buoy", 30)
    data = {"raw": [3, str(work / "blend/a.jsonl"), 1, str(work / "blend/b.jsonl")], "heldOut": 0.1}
    run = run_on(work, "blend-run", 6, data, "dataset.num_workers=1", gpus=2, validation={"interval": 3, "batches": 1})
    assert list(seen(run)) == [1, 2, 3, 4, 5, 6]
    assert_as_listed(run, tokenizer)
    assert losses(run)[6] == pytest.approx(by_transformers(work / "dense", seen(run)[6])[0], rel=0.002)
    trained = {each.text for step in range(1, 7) for each in listed(run, step)}
    assert validated(run, tokenizer) == {text for each in texts for text in each if draw_of(text) < 0.1 * 2**64}
    assert not validated(run, tokenizer) & trained
    sizes = [sum(len(tokenizer(text).input_ids) + 1 for text in each if draw_of(text) >= 0.1 * 2**64) for each in texts]
    sources = report_for(str(run.out)).to_json()["sources"]
    assert [(each["tokens"], each["epochs"]) for each in sources] == [
        (tokens, pytest.approx(tokens / size)) for tokens, size in zip((18 * 64, 6 * 64), sizes, strict=True)
    ]
    first = listed(run, 2)[0]
    assert f"{first.file}, record {first.record} (" in cli("data", run.out, "--step", 2).out
    assert cli("data", run.out, "--step", 2, "--json").json[0]["text"] == first.text
    for words, message in (((run.out, "--step", 7), "give one from 1 to 6"), ((work / "blend", "--step", 1), "error:")):
        refused = cli("data", *words)
        assert refused.code == 2 and message in refused.err


@thorough
def test_a_run_that_is_lengthened_resized_moved_and_given_files_repeats_nothing(work, tokenizer):
    texts = write(work / "growing/a.jsonl", "Berth", 150)
    run_on(work, "grown", 3, {"raw": [str(work / "growing")]}, gpus=2)
    shutil.move(work / "growing", work / "moved")
    texts += write(work / "moved/b.jsonl", "Buoy", 60)
    tokens = sum(len(tokenizer(text).input_ids) + 1 for text in texts)
    steps = 3 + (tokens - 3 * 256) // 192
    run = run_on(work, "grown", steps, {"raw": [str(work / "moved")]}, sequenceLength=32, globalBatchSize=6, **ASKED)
    assert "of which 1 had been tokenised before" in said(run)
    assert_as_listed(run, tokenizer)
    read = Counter()
    for step in range(1, steps + 1):
        for each in listed(run, step):
            read[each.text] += each.tokens
    assert all(count <= len(tokenizer(text).input_ids) + 1 for text, count in read.items())
    assert read.total() > tokens - 192 and any(each.text.startswith("Buoy") for each in listed(run, 4))


@thorough
def test_an_anneal_on_one_epoch_of_new_data_reads_each_document_once(work, tokenizer):
    parent = run_on(work, "parent", 5, {"raw": [str(work / "text.jsonl")]})
    texts = write(work / "gold.jsonl", "Gold", 182)
    steps = 5 - sum(len(tokenizer(text).input_ids) + 1 for text in texts) // -256
    checkpoint = {"interval": 100, "async": False, "loadFrom": str(parent.out / "checkpoints/iter_0000005")}
    run = run_on(work, "anneal", steps, {"raw": [str(work / "gold.jsonl")]}, checkpoint=checkpoint)
    assert sorted(texts_in(tokenizer, seen(run))[:182]) == sorted(texts)
    assert "the run makes 1." in said(run) and listed(run, 5) == listed(parent, 5)


@thorough
@pytest.mark.parametrize(
    ("gpus", "parallelism"), [(3, {"pp": 3}), (2, {"pp": 2, "vp": 2}), (2, {"cp": 2})], ids=["pp", "vp", "cp"]
)
def test_every_layout_reads_the_same_sequences(work, request, gpus, parallelism):
    data, checkpoint = {"raw": [str(work / "text.jsonl")]}, {"interval": 100, "async": False, "skipSteps": "2"}
    if parallelism == {"pp": 3}:
        parallelism = parallelism | {"layout": "Et|tt|tL"}
    options = {"model": "deep", "gpus": gpus, "parallelism": parallelism, "checkpoint": checkpoint}
    run = run_on(work, f"layout-{request.node.callspec.id}", 3, data, **options)
    from_files = Loaded(work / "deep").tokenizer
    for step in (1, 3):
        ids = [[*from_files(each.text).input_ids, 0] for each in listed(run, step)]
        skipped = len(ids[0]) - listed(run, step)[0].tokens
        tokens = [*itertools.chain(*ids)][skipped:]
        tokens += from_files(listed(run, 2)[0].text).input_ids[:1] if step == 1 else [0]
        rows = [(tokens[n : n + 64], tokens[n + 1 : n + 65]) for n in range(0, 256, 64)]
        assert losses(run)[step] == pytest.approx(by_transformers(work / "deep", rows)[0], rel=0.002)


@thorough
@pytest.mark.parametrize(
    ("gpus", "parallelism"),
    [(1, {}), (3, {"pp": 3, "layout": "Et|tt|tL"}), (2, {"cp": 2}), (4, {"cp": 2, "pp": 2})],
    ids=["alone", "pp", "cp", "cp-pp"],
)
def test_masked_documents_give_the_loss_and_gradient_of_each_document_alone(work, request, gpus, parallelism):
    data = {"raw": [str(work / "text.jsonl")], "maskDocuments": True}
    run = run_on(work, f"masked-{request.node.callspec.id}", 2, data, model="deep", gpus=gpus, parallelism=parallelism)
    for step, rows in seen(run).items():
        assert [len(row) for row, _ in rows] == [64] * 4
        (loss, norm), (_, unmasked_norm) = (by_transformers(work / "deep", rows, each) for each in (0, None))
        assert (losses(run)[step], logged(run, "grad norm")[step]) == (
            pytest.approx(loss, rel=0.002),
            pytest.approx(norm, rel=0.015),
        )
        assert abs(unmasked_norm / norm - 1) > 0.05
    assert list(seen(run)) == [1, 2]


@thorough
def test_tokens_from_elsewhere_are_a_stream_too(work, tokenizer):
    made = run_on(work, "maker", 1, {"raw": [str(work / "text.jsonl")]})
    (part,) = {each["part"] for each in order_in(made)["file_sets"][0]["files"][0]["extents"]}
    data = {"paths": [part], "maskDocuments": True}
    run = run_on(work, "own-tokens", 2, data, validation={"interval": 2, "batches": 1})
    lines = [json.loads(line)["text"] for line in (work / "text.jsonl").read_text().splitlines()]
    assert [(each.file, each.text) for each in listed(run, 1)] == [
        (f"{part}.bin", lines[each.record - 1]) for each in listed(run, 1)
    ]
    assert (
        texts_in(tokenizer, {1: seen(run)[1]})
        == [each.text for each in listed(run, 1)][: len(texts_in(tokenizer, {1: seen(run)[1]}))]
    )
    assert validated(run, tokenizer) == set(lines[-2:])
    assert losses(run)[2] == pytest.approx(by_transformers(work / "dense", seen(run)[2], 0)[0], rel=0.002)


@thorough
def test_with_validation_paths_it_validates_on_those_alone_and_holds_nothing_out(work, tokenizer):
    texts, parts = {}, {}
    for name, count in (("Berth", 30), ("Buoy", 40)):
        texts[name] = write(work / f"{name}.jsonl", name, count)
        made = run_on(work, f"maker-{name}", 1, {"raw": [str(work / f"{name}.jsonl")], "heldOut": 0})
        parts[name] = [each["part"] for each in order_in(made)["file_sets"][0]["files"][0]["extents"]]
    validation = {"interval": 2, "batches": 1, "paths": parts["Buoy"]}
    run = run_on(work, "validated", 3, {"paths": parts["Berth"]}, validation=validation)
    assert sorted(texts_in(tokenizer, seen(run))[:30]) == sorted(texts["Berth"])
    assert validated(run, tokenizer) == set(texts["Buoy"])


def validated(run, tokenizer):
    sets = example_sets.read(max(run.out.glob(f"checkpoints/iter_*/{example_sets.EXAMPLES_FILE}")))
    return {text for each in sets for text in tokenizer.decode(each.tokens).split(END) if text}


def order_in(run):
    return json.loads(max(run.out.glob("checkpoints/iter_*/pilothouse-data.json")).read_text())


@thorough
def test_a_run_that_began_in_megatrons_order_keeps_it(work):
    data = {"raw": [str(work / "text.jsonl")]}
    whole = run_on(work, "megatron", 4, data | {"order": "megatron"})
    run_on(work, "megatron-resumed", 2, data | {"order": "megatron"})
    resumed = run_on(work, "megatron-resumed", 4, data)
    assert seen(resumed) == seen(whole) and list(seen(whole)) == [1, 2, 3, 4]
    assert not list(resumed.out.glob("checkpoints/*/pilothouse-data.json"))


@thorough
def test_chat_that_gains_a_file_and_another_length_repeats_no_example(work, tokenizer):
    def talk(name, count):
        pairs = [{"prompt": f"{name} {n}?", "completion": f"{name} {n} is clear."} for n in range(count)]
        (work / "talks").mkdir(exist_ok=True)
        (work / f"talks/{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        return [pair["completion"] for pair in pairs]

    answers, data = talk("Berth", 40), {"chat": [str(work / "talks")], "heldOut": 0}
    run_on(work, "chat-run", 3, data, task="sft", sequenceLength=128, globalBatchSize=2, gpus=2)
    answers += talk("Buoy", 10)
    run = run_on(work, "chat-run", 12, data, task="sft", sequenceLength=192, globalBatchSize=2, **ASKED)
    learnt = {
        step: [tokenizer.decode(labels).split("<|im_end|>")[:-1] for _, labels in rows]
        for step, rows in seen(run).items()
    }
    in_order = [answer for packs in learnt.values() for pack in packs for answer in pack]
    assert sorted(in_order[:50]) == sorted(answers) and len(in_order) > 50
    for step, packs in learnt.items():
        named = [
            f"{each.file.rpartition('/')[2].removesuffix('.jsonl')} {each.record - 1} is clear."
            for each in listed(run, step)
        ]
        assert named == [*itertools.chain(*packs)]
        assert all(name in each.text for name, each in zip(named, listed(run, step), strict=True))
