"""The data stage on conversations, against transformers' own tokens and masks."""

import itertools
import json

import numpy
import pyarrow.parquet
import pytest
from chat_templates import CHATML, DEEPSEEK, MARKED, MISTRAL, unmarked
from data_samples import BOM, jsonl, sentences, turns, write
from hypothesis import given
from hypothesis import strategies as st

from pilothouse_pod.formats.exit_codes import FATAL
from pilothouse_pod.formats.run import Layout
from pilothouse_pod.trainers.data import chat
from pilothouse_pod.trainers.data.masks import Example

pytestmark = pytest.mark.slow
SYSTEM = {"role": "system", "content": "Be brief."}
PAIRS = [turns(f"Berth {n}?", text) for n, text in enumerate(sentences(100))]


def with_call(arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [*turns("When?"), answer, {"role": "tool", "content": "06:10"}, *turns("", "At ten past six.")[1:]]


CONVERSATIONS = {
    "one turn": turns("Where to?", "Cork."),
    "several turns": [SYSTEM, *turns("Where to?", "Cork.", "And then?", "Brest, 港 🚢", "Why?", "Café.")],
    "an answer that the question holds": turns("Say yes", "yes", "yes", "yes"),
    "spaces": turns(" Where to?\n", "  Cork.\n\n", "And then?", "Brest. "),
    "an empty answer": turns("Well?", "", "Well?", "No."),
    "a last question": [SYSTEM, *turns("Where to?", "Cork.", "Thanks.")],
    "reasoning": [each | {"reasoning_content": "Hm."} for each in turns("a", "<think>Hm.</think>b", "c", "d")],
    "a tool": with_call({"port": "Cork"}),
}


def rows(result, split="training"):
    assert result.code == 0, result.err
    path = result.folder / f"{split}.idx.parquet"
    return pyarrow.parquet.read_table(path).to_pylist() if path.exists() else []


def examples(result, split="training"):
    """Each one's tokens, and which of them are learnt. The stored mask is one ahead, as it goes with the labels."""
    return sorted(
        (row["input_ids"][start:end], [False, *row["loss_mask"][start : end - 1]])
        for row in rows(result, split)
        for start, end in itertools.pairwise([*row["seq_start_id"], len(row["input_ids"])])
    )


def by_transformers(tokenizer, messages, template=CHATML, **options):
    """Up to the end of the last answer."""
    found = tokenizer.apply_chat_template(
        messages, chat_template=template, return_assistant_tokens_mask=True, **options
    )
    end = len(found.input_ids) - found.assistant_masks[::-1].index(1)
    return found.input_ids[:end], [bool(each) for each in found.assistant_masks[:end]]


def learnt(tokenizer, example):
    return tokenizer.decode(list(itertools.compress(*example)))


@pytest.fixture
def pack(stage, tokenizer, tmp_path):
    """Runs the stage on records, or on lists of messages."""

    def run(records, template=CHATML, name="chat.jsonl", **settings):
        tokenizer.chat_template = template and unmarked(template)
        listed = [{"messages": each} if isinstance(each, list) else each for each in records]
        return stage(chat=[write(tmp_path / name, listed)], **{"sequence_length": 128, "held_out": 0} | settings)

    return run


@pytest.mark.parametrize("case", CONVERSATIONS)
@pytest.mark.parametrize("template", MARKED)
def test_tokens_and_masks_are_those_of_transformers(pack, tokenizer, template, case):
    result = pack([CONVERSATIONS[case]], MARKED[template])
    assert examples(result) == [by_transformers(tokenizer, CONVERSATIONS[case], MARKED[template])]


def test_a_real_models_template_is_applied(pack, tokenizer):
    messages = CONVERSATIONS["several turns"][1:]
    (example,) = examples(pack([messages], tokenizer.chat_template))
    assert example[0] == tokenizer.apply_chat_template(messages).input_ids[:-1]
    assert learnt(tokenizer, example) == "Cork.<|im_end|>Brest, 港 🚢<|im_end|>Café.<|im_end|>"


@pytest.mark.parametrize("name", ["chat.jsonl", "chat.jsonl.gz", "chat.parquet"])
def test_the_three_forms_give_the_same_example(pack, tokenizer, name):
    shared = [{"from": "human", "value": "Where to?"}, {"from": "gpt", "value": "Cork."}]
    records = [turns("Where to?", "Cork."), {"conversations": shared}, {"prompt": "Where to?", "completion": "Cork."}]
    assert examples(pack(records, name=name)) == [by_transformers(tokenizer, records[0])] * 3


def test_a_file_saved_on_windows_gives_the_same_examples(pack, stage, tmp_path):
    windows = BOM + jsonl({"messages": each} for each in PAIRS).replace(b"\n", b"\r\n\r\n")
    clean = rows(pack(PAIRS))
    assert rows(stage(chat=[write(tmp_path / "b.jsonl", windows)], sequence_length=128, held_out=0)) == clean


@pytest.mark.parametrize("template", MARKED)
def test_answers_in_the_prompt_carry_no_loss(pack, tokenizer, template):
    (example,) = examples(pack([{"prompt": turns("a", "Cork.", "c"), "completion": "Brest."}], MARKED[template]))
    assert "Brest." in learnt(tokenizer, example)
    assert "Cork." not in learnt(tokenizer, example)


@pytest.mark.parametrize(("template", "wanted"), [(CHATML, {"port": "Cork"}), (DEEPSEEK, '{"port": "Cork"}')], ids="ab")
@pytest.mark.parametrize("stored", [{"port": "Cork"}, '{"port": "Cork"}'])
def test_tools_reach_the_template_in_the_form_that_it_takes(pack, tokenizer, template, wanted, stored):
    tools = [{"type": "function", "function": {"name": "tide"}}]
    result = pack([{"messages": with_call(stored), "tools": json.dumps(tools)}], template)
    assert examples(result) == [by_transformers(tokenizer, with_call(wanted), template, tools=tools)]


def test_a_call_that_the_template_leaves_out_is_not_learnt_as_silence(pack, tokenizer):
    result = pack([with_call({})], tokenizer.chat_template)
    assert result.code == FATAL
    assert "chat.jsonl, line 1, calls the tool tide, which the chat template leaves out" in result.err


def test_a_record_that_the_template_refuses_is_named(pack):
    records = [PAIRS[0], b"", [*turns("a"), *turns("b", "c")]]
    message = "chat.jsonl, line 3, is refused by the chat template (roles must alternate)"
    assert message in pack(records, MISTRAL).err
    allowed = pack(records, MISTRAL, max_bad_records=1)
    assert message in allowed.out
    assert len(examples(allowed)) == 1


def test_without_a_template_only_a_prompt_and_completion_will_do(pack, tokenizer):
    (example,) = examples(pack([{"prompt": "Where to?", "completion": " Cork."}], None))
    assert example[0] == [*tokenizer("Where to? Cork.").input_ids, tokenizer.eos_token_id]
    assert learnt(tokenizer, example) == " Cork.<|im_end|>"
    refused = pack(PAIRS, None)
    assert refused.code == FATAL
    assert "has no chat template; set training.data.tokenizer" in refused.err


def test_what_is_cut_or_left_out_is_counted_and_named(pack, tokenizer, tmp_path):
    long, short = "tide " * 40, turns("a", "b")
    records = [short, turns("a", long), turns(long, "b"), turns("a"), turns("a", "b", long)]
    result = pack(records, sequence_length=32)
    whole, cut = by_transformers(tokenizer, short), tuple(each[:33] for each in by_transformers(tokenizer, records[1]))
    assert examples(result) == sorted([whole, whole, cut])
    tokens = f"{32 + 2 * (len(whole[0]) - 1)} tokens ({sum(cut[1]) + 2 * sum(whole[1])} in answers)"
    assert [line.removeprefix("pilothouse: ") for line in result.out.splitlines()[2:]] == [
        f"cut to 32 tokens: {tmp_path}/chat.jsonl, line 2",
        f"left out for having no answer: {tmp_path}/chat.jsonl, line 4",
        f"left out for having no answer in the first 32 tokens: {tmp_path}/chat.jsonl, line 3",
        f"result: the examples: 3 records, {tokens} in 2 sequences; the run makes 10 epochs",
        "result: 0 records held out",
        "result: 1 record cut to 32 tokens",
        "result: 1 record left out for having no answer",
        "result: 1 record left out for having no answer in the first 32 tokens",
    ]


@pytest.mark.parametrize("records", [[], [turns("tide " * 200, "b")]])
def test_chat_with_nothing_to_learn_is_refused(pack, records):
    result = pack(records)
    assert result.code == FATAL
    assert "no example is left to train on" in result.err


def test_packing_keeps_every_example_and_leaves_no_two_packs_that_fit_in_one():
    shared = []

    @given(st.lists(st.integers(1, 16), max_size=40))
    def check(sizes):
        given_examples = [Example([n] * (size + 1), []) for n, size in enumerate(sizes)]
        packs = chat.fill(given_examples, 16)
        assert sorted(itertools.chain(*packs)) == given_examples
        used = sorted(sum(len(example.tokens) - 1 for example in each) for each in packs)
        assert all(0 < size <= 16 for size in used)
        assert len(used) < 2 or used[0] + used[1] > 16
        shared.append(1 < len(packs) < len(sizes))

    check()
    assert sum(shared) > 30


@pytest.mark.parametrize("cp", [1, 2])
def test_packs_fit_the_sequence_and_the_trainer_is_told_their_limits(pack, tokenizer, cp):
    result = pack(PAIRS, layout=Layout(cp=cp))
    sizes = [numpy.diff([*row["seq_start_id"], len(row["input_ids"])]) - 1 for row in rows(result)]
    assert max(map(sum, sizes)) <= 128 < 1.1 * sum(map(sum, sizes)) / len(sizes)
    assert cp == 1 or not any((each % 4).any() for each in sizes)
    wanted = [by_transformers(tokenizer, each) for each in PAIRS]
    assert sorted(learnt(tokenizer, each) for each in examples(result)) == sorted(learnt(tokenizer, e) for e in wanted)
    (limits,) = json.loads((result.folder / "packing.json").read_text())
    assert limits == {
        "max_samples_per_bin": max(map(len, sizes)),
        "dataset_max_seqlen": max(map(max, sizes)),
        "min_packed_seqlen": min(map(sum, sizes)),
    }


@pytest.mark.parametrize(("count", "share", "held"), [(100, 0.05, 5), (100, 0.5, 50), (3, 0.01, 1), (2, 0.5, 0)])
def test_a_share_is_held_out(pack, tokenizer, count, share, held):
    result = pack(PAIRS[:count], held_out=share)
    training, validation = examples(result), examples(result, "validation")
    assert len(validation) == held
    assert sorted(training + validation) == sorted(by_transformers(tokenizer, each) for each in PAIRS[:count])
    assert f"result: {held} record{'s' * (held != 1)} held out" in result.out


def test_data_of_many_windows_holds_out_the_share_and_no_copy_of_what_is_trained_on(pack, monkeypatch):
    monkeypatch.setattr(chat, "_WINDOW_TOKENS", 40)
    result = pack(PAIRS * 2, held_out=0.3)
    training, validation = examples(result), examples(result, "validation")
    assert len(training) + len(validation) == 200
    assert 40 <= len(validation) <= 80
    assert not [each for each in validation if each in training]


def test_the_seed_decides_the_order_and_not_what_is_held_out(pack):
    first, again, other = (pack(PAIRS, held_out=0.1, seed=seed, name=f"{n}.jsonl") for n, seed in enumerate((1, 1, 2)))
    assert rows(first) == rows(again) != rows(other)
    assert examples(first, "validation") == examples(other, "validation")


def test_a_restart_after_a_failure_packs_again_and_later_runs_skip(stage, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("the mount is gone")

    settings = {"chat": [write(tmp_path / "a.jsonl", [{"messages": each} for each in PAIRS])], "sequence_length": 256}
    with monkeypatch.context() as failing:
        failing.setattr(pyarrow.parquet.ParquetWriter, "write_table", fail)
        assert stage(**settings).code == 1
    assert len(examples(stage(**settings))) == 95
    assert "stage data is skipped" in stage(**settings).out


def test_nemo2_gets_the_same_packs_as_a_numpy_file(pack):
    result = pack(PAIRS, engine="nemo2", held_out=0.1)
    for split in chat.SPLITS:
        assert numpy.load(result.folder / f"{split}.npy", allow_pickle=True).tolist() == rows(result, split) != []
