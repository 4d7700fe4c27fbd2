"""Which examples a run validates on: of named sets, of its sources, and from the runs before it."""

import math
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy
import pytest
from data_samples import BOM, jsonl, run_of, sentences, turns, write

from pilothouse_pod.data import example_sets, named_sets, run_order, source_sets
from pilothouse_pod.data.example_sets import CONTROL, EARLIER, NAMED, SOURCE, TEXT, Window
from pilothouse_pod.data.raw import draw_of
from pilothouse_pod.engines.stage_commands import sets_file
from pilothouse_pod.records.exit_codes import FATAL
from pilothouse_pod.spec.run import Validation
from pilothouse_pod.spec.validation import source_tokens, steps_of_a_validation

STREAM = {"engine": "bridge", "order": "stream", "validation": Validation(interval=10, batches=1)}
END = "<|endoftext|>"


def texts_of(found, tokenizer, marks=(TEXT,)):
    edges = numpy.cumsum(found.sizes)[:-1]
    examples = zip(numpy.split(found.tokens, edges), numpy.split(found.marks, edges), strict=True)
    return [tokenizer.decode(tokens[numpy.isin(its, marks)]) for tokens, its in examples]


@pytest.fixture
def named(stage, tmp_path):
    """Runs the data stage of a run whose only data is the set `mine`."""

    def prepare(*files, **settings):
        settings["validation"] = Validation(interval=1, batches=1, sets=tuple(f"mine={file}" for file in files))
        result = stage(into=tmp_path / "prepared", **settings)
        (result.found,) = example_sets.read(Path(sets_file(run_of(tmp_path / "prepared", **settings)))) or [None]
        return result

    return prepare


def test_a_set_is_the_same_in_any_format_order_and_division_into_files(named, tmp_path, tokenizer):
    texts = sentences(30)
    plain = named(write(tmp_path / "a.jsonl", texts)).found
    assert sorted(texts_of(plain, tokenizer)) == sorted(texts)
    assert plain.text_bytes == sum(len(text.encode()) for text in texts)
    assert all(text == END for text in texts_of(plain, tokenizer, [CONTROL]))
    write(tmp_path / "b/test.parquet", texts[:10:-1])
    write(tmp_path / "b/more.jsonl", BOM + jsonl([text + END for text in texts[5:11]]).replace(b"\n", b"\r\n"))
    assert named(tmp_path / "b", write(tmp_path / "c.csv", [*texts[:5], " "])).found.same_as(plain)


def test_of_a_large_set_the_same_text_is_chosen_whatever_its_order(named, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(named_sets, "SET_BYTES", 2000)
    texts = sentences(200)
    ahead, back = (named(write(tmp_path / f"{n}.jsonl", texts[::n])).found for n in (1, -1))
    assert ahead.same_as(back) and 1700 < ahead.text_bytes <= 2000
    assert texts_of(ahead, tokenizer) == sorted(texts, key=draw_of)[: len(ahead.sizes)]


@pytest.mark.parametrize("has_template", [True, False])
def test_only_the_answers_of_chat_are_scored(named, tmp_path, tokenizer, has_template):
    tokenizer.chat_template = tokenizer.chat_template if has_template else None
    records = [
        {"messages": turns("Tide?", "Low, 港.", "Later?", "High.")},
        {"prompt": "Fog?", "chosen": "Yes.", "rejected": "No."},
        {"prompt": "of the text", "text": "A document."},
    ]
    found = named(write(tmp_path / "chat.jsonl", records)).found
    texts = texts_of(found, tokenizer)
    assert sorted(text.replace(" ", "") for text in texts) == ["Adocument.", "Low,港.High.", "Yes."]
    assert found.text_bytes == sum(len(text.encode()) for text in texts)
    assert (found.marks == CONTROL).sum() == 4


@pytest.mark.parametrize(
    ("content", "named_in_it"),
    [([{"body": "a"}], "line 1"), ([" "], "bad.jsonl"), (b'{"text": "a"}\n{\n', "line 2"), (None, "bad.jsonl")],
)
def test_a_set_that_cannot_be_used_ends_the_data_stage(named, tmp_path, content, named_in_it):
    result = named(write(tmp_path / "bad.jsonl", content) if content else tmp_path / "bad.jsonl")
    assert (result.code, result.found) == (FATAL, None) and named_in_it in result.out + result.err


def test_a_set_past_the_limit_is_refused_unread(named, tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(named_sets.MOST_FILE_BYTES + 1)
    assert named(tmp_path / "huge.jsonl").code == FATAL


def test_a_set_that_the_run_trains_on_is_named(named, tmp_path):
    file = write(tmp_path / "text/a.jsonl", sentences(20))
    assert f"warning: the run trains on {file}" in named(file, raw=[tmp_path / "text"]).out


def chosen(result, tokenizer, stored=(), **settings):
    run = run_of("/", **{"chat" if result.made.is_chat else "raw": ["/"]}, **STREAM | settings)
    chooser = source_sets.Chooser(run, stored, result.made, tokenizer.backend_tokenizer)
    if result.made.is_chat:
        return chooser.of_chat()
    return chooser.of_text(run_order.orders(run, result.made, None).held_out)


def test_a_sources_examples_are_held_out_text_from_all_over_it_and_outlast_any_change(stage, tmp_path, tokenizer):
    texts = [[text + "🚢" * 9 for text in sentences(500, n)] for n in range(4)]
    for n, its in enumerate(texts):
        write(tmp_path / f"web/{n}.jsonl", its)
    settings = {"raw": [tmp_path / "web"], "held_out": 0.5, **STREAM}
    (first,) = chosen(stage(**settings), tokenizer)
    held = [text for its in texts for text in its if draw_of(text) < 2**63]
    found = texts_of(first, tokenizer)
    assert 2**14 - 16 <= len(first.tokens) - len(found) <= 2**14
    assert 0 < len(set(found) - set(held)) <= 4 and all(any(h.startswith(text) for h in held) for text in found)
    assert first.text_bytes == sum(len(text.encode()) for text in found)
    assert {text[:5] for text in found} >= {f"Log {n}" for n in range(4)}

    write(tmp_path / "web/new.jsonl", sentences(500, 9))
    grown = stage(**settings)
    assert not chosen(grown, tokenizer, global_batch_size=1024)[0].same_as(first)
    assert chosen(grown, tokenizer, [first], global_batch_size=1024)[0].same_as(first)
    assert not chosen(grown, tokenizer, [first], asked=("validation.batches",))[0].same_as(first)
    assert not chosen(grown, tokenizer, [replace(first, files=["gone"])])[0].same_as(first)


def test_a_source_that_is_too_small_for_the_share_still_has_a_document_held_out(stage, tmp_path, tokenizer):
    texts = [sentences(count, count) for count in (3000, 20, 30)]
    result = stage(raw=[write(tmp_path / f"{len(each)}.jsonl", each) for each in texts], held_out=0.002, **STREAM)
    large, *small = (texts_of(each, tokenizer) for each in chosen(result, tokenizer))
    assert small == [[min(each, key=draw_of)] for each in texts[1:]]
    assert result.made.parts[0].held_records == len(large) > 1


def test_each_entry_of_chat_is_a_source_that_weighs_as_its_answers(stage, tmp_path, tokenizer):
    files = [
        write(tmp_path / f"{word}.jsonl", [{"messages": turns(f"{n}?", word * 4)} for n in range(60)])
        for word in (" ship", " sea and ship")
    ]
    result = stage(chat=files, held_out=0.3, sequence_length=128, **STREAM)
    sets = chosen(result, tokenizer)
    assert [set(texts_of(each, tokenizer)) for each in sets] == [{" ship" * 4}, {" sea and ship" * 4}]
    assert [each.name for each in sets] == list(map(str, files))
    assert sum(each.weight for each in sets) == result.made.parts[1].answer_tokens


def made_up(name, kind, *sizes, **about):
    examples = [example_sets.document(list(range(1, size)), 0, {0}) for size in sizes]
    return example_sets.set_of(examples, name=name, kind=kind, text_bytes=9, **about)


@pytest.mark.parametrize(
    ("is_own", "length", "kinds", "changed"),
    [
        (True, 64, {"web": SOURCE, "mine": NAMED, "old": EARLIER}, ["mine"]),
        (False, 64, {"web": SOURCE, "mine": NAMED, "old": EARLIER, "unlisted": EARLIER}, ["mine"]),
        (True, 16, {"web": SOURCE, "mine": NAMED, "old": EARLIER}, ["web", "mine"]),
    ],
)
def test_what_a_run_takes_over_from_its_checkpoint(is_own, length, kinds, changed):
    now = [made_up("web", SOURCE, 50), made_up("mine", NAMED, 8)]
    stored = [now[0], made_up("mine", NAMED, 9), made_up("old", SOURCE, 9), made_up("unlisted", NAMED, 9)]
    stored = [replace(each, context=32) for each in stored]
    sets, names = source_sets.carried(run_of("/", sequence_length=length), now, stored, is_own=is_own)
    assert ({each.name: each.kind for each in sets}, names) == (kinds, changed)
    assert [each.context for each in sets[:2]] == [min(length, 32), length]


@pytest.mark.parametrize("seed", range(10))
def test_each_token_is_scored_once_in_micro_batches_of_trainings_size(seed):
    dice = Random(seed)
    length, multiple, rows = dice.choice((48, 64, 512)), dice.choice((2, 4, 16)), dice.choice((1, 3, 8))
    sizes = [[dice.randint(2, dice.choice((9, 700))) for _ in range(dice.randint(1, 40))] for _ in range(3)]
    sets = [made_up(str(n), SOURCE, *each, context=dice.choice((length, 20))) for n, each in enumerate(sizes)]
    windows, labels = example_sets.windows_of(sets), []
    for each in example_sets.passes_of(windows, length=length, multiple=multiple, rows=rows, most=4):
        assert each.width % multiple == 0 and each.rows * each.width in range(0, 5 * rows * length, rows * length)
        tokens, marks = example_sets.rows_of(sets, windows, range(each.first, each.first + each.rows), each.width)
        assert (tokens[:, 1:] - tokens[:, :-1] == 1)[marks > 0].all()
        labels += tokens[:, 1:][marks > 0].tolist()
    assert sorted(labels) == sorted(token for each in sizes for size in each for token in range(1, size))


@pytest.mark.parametrize(
    ("length", "cp", "tp"), [(8192, 1, 4), (8192, 2, 8), (6144, 1, 1), (2**17, 16, 8), (384, 1, 1)]
)
def test_attention_gets_whole_blocks_of_128_in_every_row(length, cp, tp):
    windows = [Window(size, 0, 0) for size in (length, 700, 100, 1) for _ in range(1100) if size <= length]
    multiple = example_sets.width_multiple(length, cp, tp)
    for each in example_sets.passes_of(windows, length=length, multiple=multiple, rows=1, most=8):
        assert each.width / (2 * cp if cp > 1 else 1) % 128 == each.width % (cp * tp) == 0


@pytest.mark.parametrize(("replicas", "group", "batch"), [(4, 16, 1536), (32, 16, 2048), (2048, 1, 2048)])
def test_100_sources_on_up_to_2048_gpus_cost_less_than_ten_batches_did(replicas, group, batch):
    sizes = {"global_batch_size": batch, "sequence_length": 8192, "validation": Validation(interval=1000, batches=10)}
    run = run_of("/", raw=[f"/{n}" for n in range(100)], engine="bridge", **sizes)
    lengths = numpy.random.default_rng(0).lognormal(6, 1.1, 30000).clip(1, 8192).astype(int)
    lengths = lengths[lengths.cumsum() <= 100 * source_tokens(run, 100)]
    windows, rows = sorted((Window(n, 0, 0) for n in lengths.tolist()), reverse=True), replicas * group
    passes = example_sets.passes_of(windows, length=8192, multiple=16, rows=rows, most=max(batch // rows, 1))
    batches = sum(each.rows * each.width for each in passes) / run.step_tokens
    assert batches <= 3 and math.isclose(
        batches / 3, steps_of_a_validation(replace(run, gpus=rows, micro_batch_size=1)), rel_tol=0.3
    )


def test_format_1_stays_readable_and_a_damaged_file_is_named(tmp_path):
    stored = Path(__file__).with_name("validation_format_1.npz")
    (found,) = example_sets.read(stored)
    assert found.same_as(made_up("web", SOURCE, 5, 3))
    assert (found.name, found.kind, found.context, found.text_bytes, found.files) == ("web", SOURCE, 32, 9, ["a-1"])
    with pytest.raises(ValueError, match=r"cut\.npz"):
        example_sets.read(write(tmp_path / "cut.npz", stored.read_bytes()[:-40]))
