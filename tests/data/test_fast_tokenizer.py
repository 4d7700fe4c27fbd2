"""tokenizers 1.0 in the data stage: how it gets there, and that its ids are the model's own."""

import shutil

import pytest
from data_samples import sentences, write
from test_raw_stage import expected, tokens

from pilothouse_pod.data import fast_tokenizer
from support import ROOT

pytestmark = pytest.mark.slow
WHEELS = ROOT / ".tools/wheels/fast"
TEXTS = [*sentences(300), "ends itself<|endoftext|>", "\x00\x1b \ufeff\U0010ffff", "7" * 5000, " " * 999 + "."]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(fast_tokenizer, "WORTH_IT_BYTES", 0)
    return write(tmp_path / "a.jsonl", TEXTS)


def wanted(tokenizer):
    return expected(tokenizer, [text.removesuffix("<|endoftext|>") for text in TEXTS])


@pytest.mark.parametrize("way", ["from the shared folder", "by pip"])
def test_it_gives_the_ids_of_the_models_own(stage, tokenizer, corpus, tmp_path, monkeypatch, way):
    if way == "by pip":
        monkeypatch.setenv("PIP_FIND_LINKS", str(WHEELS))
    else:
        shutil.copytree(WHEELS, tmp_path / "out/.tools")
    result = stage(raw=[corpus], into=tmp_path / "out")
    assert tokens(result) == wanted(tokenizer)
    assert "tokenising with tokenizers 1.0.1" in result.out and "warning" not in result.out


def test_a_wheel_that_was_changed_is_not_run(stage, tokenizer, corpus, tmp_path, monkeypatch):
    (wheel,) = shutil.copytree(WHEELS, tmp_path / "out/.tools").iterdir()
    wheel.write_bytes(wheel.read_bytes() + b"\0")
    monkeypatch.setattr(fast_tokenizer, "_download", lambda _: None)
    result = stage(raw=[corpus], into=tmp_path / "out")
    assert tokens(result) == wanted(tokenizer)
    assert f"to {tmp_path}/out/.tools/" in result.out and "tokenising with" not in result.out


@pytest.mark.parametrize(
    "flaw",
    [
        "texts = [text.replace('🚢', '') for text in texts]",  # which only the data has
        "import os; os._exit(9)",
        "raise ValueError('unknown model')",
    ],
)
def test_the_models_own_takes_over_from_one_that_goes_wrong(stage, tokenizer, corpus, tmp_path, monkeypatch, flaw):
    def unpack_spoilt(run, scratch, unpack=fast_tokenizer.unpack):
        folder = unpack(run, scratch)
        with open(f"{folder}/tokenizers/__init__.py", "a") as file:
            file.write(f"""
class Tokenizer:
    def from_str(file, real=Tokenizer):
        Tokenizer.real = real.from_str(file).compile()
        return Tokenizer
    def compile():
        return Tokenizer
    def encode_batch(texts):
        {flaw}
        return Tokenizer.real.encode_batch(texts)
""")
        return folder

    shutil.copytree(WHEELS, tmp_path / "out/.tools")
    monkeypatch.setattr(fast_tokenizer, "unpack", unpack_spoilt)
    result = stage(raw=[corpus], into=tmp_path / "out")
    assert tokens(result) == wanted(tokenizer)
    assert "warning: the model's own, slower tokenizer takes over" in result.out
