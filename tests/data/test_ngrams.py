"""The search for examples, against a reference that works word by word on strings."""

import re
import unicodedata
from collections import Counter
from random import Random

import pytest

from pilothouse_pod.data import ngrams
from pilothouse_pod.data.ngrams import Index

WORDS = [
    "tide",
    "buoy",
    "keel",
    "leek",
    "12",
    "21",
    "café",
    "cafe",
    "маяк",
    "港",
    "灯",
    "a" * 20 + "b" + "a" * 20,
    "a" * 41,
]
GAPS = (" ", "  ", "\n", ", ", "-", "\u00a0", " “", "’ ", "\t_")
QUESTION = "Which of the two harbour pilots brought the grain ship through the narrows in fog"


def words_of(text):
    return re.findall(r"[港灯]|[^\W_港灯]+", unicodedata.normalize("NFKC", text).casefold())


def grams_of(words):
    return [tuple(words[n : n + 8]) for n in range(len(words) - 7)]


def reference(tasks, texts):
    wanted = []
    for examples in tasks.values():
        grams = [grams_of(words_of(prompt) + words_of(answer)) for prompt, answer in examples]
        counts, most = Counter(gram for each in grams for gram in each), min(10, max(2, len(examples) // 2))
        for (prompt, _), each in zip(examples, grams, strict=True):
            spans = [(set(range(n, n + 8)), gram) for n, gram in enumerate(each)]
            common = {word for span, gram in spans if counts[gram] > most for word in span}
            wanted.append((set(range(len(words_of(prompt)))), [pair for pair in spans if not pair[0] & common]))
    for number, text in enumerate(texts):
        has = set(grams_of(words_of(text)))
        for example, (prompt, spans) in enumerate(wanted):
            own = set().union(*(span for span, _ in spans))
            shared = set().union(*(span for span, gram in spans if gram in has))
            if any(len(shared & each) >= 8 and len(shared & each) > len(each) / 2 for each in (own, own & prompt)):
                yield number, example


def found(examples, *texts):
    examples = [each if isinstance(each, tuple) else (each, "") for each in examples]
    return list(Index.of({"task": examples}).search(enumerate(texts)))


@pytest.mark.parametrize("seed", range(4))
def test_it_finds_what_the_reference_finds_among_whole_and_partial_copies(seed, monkeypatch):
    monkeypatch.setattr(ngrams, "_BATCH_CHARACTERS", 3000)
    draw = Random(seed)

    def words(most):
        return draw.choices(WORDS, k=draw.randint(0, most))

    def written(words):
        forms = (str, str.upper, str.title, lambda word: unicodedata.normalize("NFD", word))
        return "".join(draw.choice(forms)(word) + draw.choice(GAPS) for word in words)

    heading = draw.choices(WORDS, k=12)
    plain = {
        "none": [],
        "free": [(words(30), words(15)) for _ in range(30)],
        "headed": [(heading + words(20), words(5)) for _ in range(30)],
    }
    plain["again"] = plain["free"][:3]
    tasks = {task: [tuple(map(written, each)) for each in examples] for task, examples in plain.items()}
    texts = []
    for _ in range(200):
        text = words(10)
        for prompt, answer in draw.sample(plain["free"] + plain["headed"], draw.randint(0, 3)):
            copy = (prompt + answer)[draw.randint(0, 8) : draw.randint(5, 45)]
            text += [word for word in copy if draw.random() > 0.04] + words(3)
        texts.append(written(text))
    expected = list(reference(tasks, texts))
    assert 30 < len(expected) < 200  # of about 300 copies
    assert list(Index.of(tasks).search(enumerate(texts))) == expected


def test_over_half_of_an_example_must_be_in_one_text():
    words = [f"w{n}" for n in range(20)]
    texts = [" ".join(each) for each in (words[:10], words[10:], words[:11], words[:8] + words[12:])]
    assert found([" ".join(words)], *texts) == [(2, 0), (3, 0)]


def test_a_prompt_is_found_with_another_answer_and_a_short_one_only_with_its_own():
    answer = " ".join(f"step{n}" for n in range(40))
    examples = [(QUESTION, answer), ("Moor a boat?", f"Throw a line {answer[::-1]}"), ("Who steers?", "The pilot")]
    texts = f"{QUESTION}? Nobody.", "Moor a boat? No.", " ".join(examples[1]), "Who steers? The pilot"
    assert found(examples, *texts) == [(0, 0), (2, 1)]
    assert (Index.of({"task": examples}).words[:, 1] > 0).tolist() == [True, True, False]


@pytest.mark.parametrize("count", [3, 30])
def test_boilerplate_neither_counts_as_a_copy_nor_hides_one(count):
    heading = "The following are questions with answers about seamanship, so think with care and pick one of them. " * 2
    own = [" ".join(f"w{n}x{k}" for k in range(9)) for n in range(count)]
    assert found([heading + each for each in own], heading + QUESTION, own[2]) == [(1, 2)]


@pytest.mark.parametrize(
    ("example", "copy", "other"),
    [
        (
            "港口有3艘船，其中哪一艘最先离开了码头？",
            "他问：港口有 ３ 艘船,其中哪一艘\n最先离开了码头呢",
            "港口有船，其中最先",
        ),
        (
            "霧の夜に最初に港を出た船はどれですか",
            "さて、霧の夜に、最初に港を出た船はどれですか。",
            "霧の夜に船はどれですか",
        ),
        (thai := "เรือลำไหนออกจากท่าเรือเป็นลำแรกในคืนที่มีหมอกหนาและใครเป็นคนขับเรือลำนั้น", f"เขาถามว่า{thai}ครับ", thai[:20]),
    ],
    ids=["Chinese", "Japanese", "Thai"],
)
def test_text_without_spaces_is_found_inside_other_text(example, copy, other):
    assert found([example], other, copy) == [(1, 0)]


def test_a_copy_is_found_anywhere_in_a_text_of_several_windows():
    step = ngrams.WINDOW - 2 * ngrams.EXAMPLE_CHARACTERS
    places = [0, step - 40, ngrams.WINDOW - 40, 2 * step + 9]
    texts = [f"{'.' * place}{QUESTION}{'.' * after}" for place in places for after in (0, step)]
    assert set(found([QUESTION], *texts)) == {(n, 0) for n in range(len(texts))}


@pytest.mark.parametrize("examples", [[""], ["...", "two words"], ["0 " * 5000], ["half of a pair \ud83d \U0010ffff"]])
def test_examples_with_nothing_to_look_for_are_in_no_text(examples):
    assert found(examples, "", *examples) == []
