"""The data stage on raw text, with a real tokenizer."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from data_samples import TOKENIZER, sentences, write
from real_bridge import python_path

from pilothouse_pod.data import parts, raw
from pilothouse_pod.records import prepared
from pilothouse_pod.records.corpus import prefixes, read_corpus
from pilothouse_pod.records.exit_codes import FATAL, FAULT

pytestmark = pytest.mark.slow
END = "<|endoftext|>"  # and not the eos_token of this chat model, which ends a turn
TEXTS = sentences(60)
MEGATRON_READS = """
import json, sys
from megatron.core.datasets.indexed_dataset import IndexedDataset
sets = [IndexedDataset(prefix) for prefix in sys.argv[1:]]
print(json.dumps([[[each[n].tolist() for n in range(len(each))], each.document_indices.tolist()] for each in sets]))
"""


@pytest.fixture
def corpus(tmp_path):
    return write(tmp_path / "a.jsonl", TEXTS)


def documents(tokenizer, texts):
    return [[*ids, tokenizer.convert_tokens_to_ids(END)] for ids in tokenizer(texts).input_ids]


def expected(tokenizer, texts=TEXTS):
    return [token for document in documents(tokenizer, texts) for token in document]


def tokens(result):
    assert result.code == 0, result.err
    return [token for name in prefixes(result.made.blend()) for token in numpy.fromfile(f"{name}.bin", "<u2").tolist()]


def word_tokenizer(folder, size):
    """It knows the words w2, w3 and so on, begins each text with <s>, and is saved with truncation on."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    made = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1} | {f"w{n}": n for n in range(2, size)}, "<s>"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    made.enable_truncation(8)
    write(folder / "tokenizer.json", made.to_str().encode())
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    return write(folder / "tokenizer_config.json", [config]).parent


def test_the_real_megatron_reads_the_tokenizers_ids(stage, tokenizer, corpus, tmp_path):
    words = write(tmp_path / "words.jsonl", ["w65539 w2 " * 20, "w7"])
    large = word_tokenizer(tmp_path / "large", 65540)  # past 16 bits
    names = [*stage(raw=[corpus]).made.blend(), *stage(raw=[words], tokenizer=large).made.blend()]
    env = os.environ | {"PYTHONPATH": python_path()}
    read = subprocess.run([sys.executable, "-c", MEGATRON_READS, *names], env=env, capture_output=True, text=True)
    assert read.returncode == 0, read.stderr
    assert json.loads(read.stdout.splitlines()[-1]) == [
        [documents(tokenizer, TEXTS), list(range(61))],
        [[[0, *[65539, 2] * 20, 1], [0, 7, 1]], [0, 1, 2]],
    ]


def test_a_folder_of_every_kind_is_tokenised_in_order_and_reported(stage, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "_BATCH_CHARACTERS", 300)
    for n, name in enumerate(("a.jsonl", "b.jsonl.gz", "c/c.jsonl.zst", "d.parquet")):
        write(tmp_path / name, [{"body": text} for text in (*TEXTS[n * 15 : n * 15 + 15], *[" "] * (n == 1))])
    write(tmp_path / "e.txt", b"The end.\r\n")
    write(tmp_path / "notes.md", b"About")
    result = stage(raw=[tmp_path], text_field="body")
    wanted = expected(tokenizer, [*TEXTS, "The end.\n"])
    assert tokens(result) == wanted
    epochs = f"{10 * 2 * 32 / len(wanted):.3g}"
    assert result.out.splitlines()[-5:] == [
        f"pilothouse: left out as empty: {tmp_path}/b.jsonl.gz, line 16",
        f"pilothouse: result: {tmp_path}: 61 records, {len(wanted):,} tokens; the run makes {epochs} epochs",
        f"pilothouse: result: each document ends with {END}",
        "pilothouse: result: 1 record left out as empty",
        f"pilothouse: result: 1 file of 5 bytes left out as unreadable: {tmp_path}/notes.md",
    ]


@pytest.mark.parametrize(("asked", "end"), [("", 0), ("<|im_end|>", 2), ("1", 1)])
def test_the_separator_is_the_one_asked_for_and_never_by_default_the_end_of_a_turn(
    stage, tokenizer, corpus, asked, end
):
    result = stage(raw=[corpus], separator=asked)
    assert tokens(result) == [token for ids in tokenizer(TEXTS).input_ids for token in (*ids, end)]
    assert (result.made.separator_id, result.made.separator) == (end, tokenizer.decode([end]))


@pytest.mark.parametrize("asked", ["<|nowhere|>", "two words", "999999"])
def test_a_separator_that_is_no_token_is_refused(stage, corpus, asked):
    result = stage(raw=[corpus], separator=asked)
    assert (result.code, f"training.data.separator={asked} is no token" in result.err) == (42, True)


def test_a_text_that_ends_itself_gets_no_second_end(stage, tokenizer, tmp_path):
    path = write(tmp_path / "a.jsonl", [text + END for text in TEXTS])
    assert tokens(stage(raw=[path])) == expected(tokenizer)


@pytest.mark.parametrize("weights", [(1, 3), ()])
def test_a_sources_weight_is_spread_over_its_parts(stage, tokenizer, corpus, tmp_path, weights):
    other = write(tmp_path / "b.jsonl", few := sentences(20, seed=1))
    made = stage(raw=[weights[0], corpus, weights[1], other] if weights else [corpus, other], pods=4).made
    sizes = [len(expected(tokenizer)), len(expected(tokenizer, few))]
    shares = [each / sum(weights or sizes) for each in weights or sizes]
    blend = dict(zip(made.blend()[1::2], map(float, made.blend()[::2]), strict=True))
    assert [Path(name).name for name in blend] == ["part-0-00000", "part-0-00001", "part-0-00002", "part-1-00000"]
    for name, source in zip(blend, (0, 0, 0, 1), strict=True):
        assert blend[name] == pytest.approx(shares[source] * read_corpus(name).tokens / sizes[source])
    epochs = {str(path): 1000 * share / size for path, share, size in zip((corpus, other), shares, sizes, strict=True)}
    assert made.epochs(10, 100) == pytest.approx(epochs)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(("order", "first_makes"), [((2, 1, 0), 1), ((1, 0, 2), 2), ((0, 1, 2), 3)])
def test_several_pods_give_the_tokens_of_one_in_any_order(stage, tokenizer, tmp_path, name, order, first_makes):
    path = write(tmp_path / name, TEXTS)
    pods = {index: stage(raw=[path], index=index, pods=3, jobset="a") for index in order}
    assert tokens(pods[0]) == expected(tokenizer)
    assert [(pods[index].code, pods[index].made) for index in (1, 2)] == [(0, None)] * 2
    assert pods[0].out.count(": part-") == first_makes
    assert sum(pod.out.count(": part-") for pod in pods.values()) == 3


def test_pods_share_files_that_are_larger_than_a_part_and_cannot_be_divided(stage, tmp_path, monkeypatch):
    for n in range(10, 34):
        write(tmp_path / f"arrays/{n}.json", json.dumps([{"text": f"Berth {n} is clear."}] * 4).encode())
    monkeypatch.setattr(parts, "PART_BYTES", (tmp_path / "arrays/10.json").stat().st_size / 2)
    monkeypatch.setattr(parts, "SMALLEST_BYTES", 1)
    monkeypatch.setattr(parts, "_FEWEST_PARTS", 1)
    other, first = (stage(raw=[tmp_path / "arrays"], index=index, pods=2, jobset="a") for index in (1, 0))
    assert [pod.out.count(": part-") for pod in (other, first)] == [24, 24]
    assert 6 <= other.out.count(": 4 records and") == 24 - first.out.count(": 4 records and") <= 18


def test_a_machine_of_many_cores_tokenises_in_several_processes(stage, tokenizer, corpus, monkeypatch):
    monkeypatch.setattr(parts, "cores", lambda: 2)
    monkeypatch.setattr(parts, "WORKERS_FROM_BYTES", 0)
    monkeypatch.setattr(parts, "PART_BYTES", 2000)
    monkeypatch.setattr(raw, "_encoder", None)  # so that this process cannot do the work
    result = stage(raw=[corpus])
    assert len(result.made.parts) > 2
    assert tokens(result) == expected(tokenizer)


def test_it_runs_where_there_is_no_cpu_affinity(stage, tokenizer, corpus, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert tokens(stage(raw=[corpus])) == expected(tokenizer)


@pytest.mark.parametrize("fails_at", ["part-0-00001.bin", "part-0-00001.idx", "part-0-00001.json", "prepared.json"])
def test_a_restart_keeps_whole_parts_and_redoes_a_half_written_one(stage, tokenizer, corpus, monkeypatch, fails_at):
    def replace(source, target, real=os.replace):
        if target.name == fails_at:
            raise OSError(errno.EIO, "Input/output error")
        real(source, target)

    monkeypatch.setattr(parts, "PART_BYTES", corpus.stat().st_size / 3)
    with monkeypatch.context() as killed:
        killed.setattr(os, "replace", replace)
        killed.setattr(Path, "unlink", lambda path, missing_ok=False: None)  # a killed pod tidies nothing
        first = stage(raw=[corpus], jobset="a")
    assert (first.code, first.made) == (FAULT, None)
    assert "stage data failed: [Errno 5] Input/output error" in first.out
    second = stage(raw=[corpus], jobset="a")
    assert tokens(second) == expected(tokenizer)
    assert second.out.count(": part-") == (0 if fails_at == "prepared.json" else 2)
    assert list(second.folder.glob(".*")) == []


def test_another_run_of_the_same_data_skips_the_work_and_still_reports(stage, corpus, monkeypatch):
    first = stage(raw=[corpus])
    monkeypatch.setattr(raw, "tokenise", None)
    second = stage(raw=[corpus], steps=20, sequence_length=64)
    assert second.made == first.made
    assert f"stage data is skipped: {first.folder} is complete" in second.out
    assert f"result: {corpus}: 60 records" in second.out


def test_more_pods_do_not_redo_data(stage, corpus):
    assert stage(raw=[corpus]).made.blend() == stage(raw=[corpus], pods=9).made.blend()


@pytest.mark.parametrize(("name", "texts"), [("a.jsonl", TEXTS[:50]), ("a.jsonl", TEXTS[::-1]), ("b.jsonl", TEXTS[1:])])
def test_changed_data_is_prepared_anew_but_not_under_a_running_jobset(stage, tokenizer, corpus, name, texts):
    os.utime(corpus, (0, 0))
    first = stage(raw=[corpus.parent], jobset="a")
    write(corpus.with_name(name), texts)
    changed, restarted = (stage(raw=[corpus.parent], jobset=jobset) for jobset in "ba")
    assert tokens(changed) == expected(tokenizer, texts if name == corpus.name else TEXTS + texts)
    assert restarted.folder == first.folder != changed.folder
    assert tokens(restarted) == expected(tokenizer)
    assert prepared.named_in(first.folder.with_name(prepared.NEWEST)) == changed.made


def test_a_changed_tokenizer_is_used(stage, tmp_path):
    settings = {"raw": [write(tmp_path / "a.jsonl", ["w2 w50"] * 20)], "tokenizer": word_tokenizer(tmp_path / "t", 9)}
    assert tokens(stage(**settings))[:4] == [0, 2, 0, 1]
    word_tokenizer(tmp_path / "t", 99)
    assert tokens(stage(**settings))[:4] == [0, 2, 50, 1]


@pytest.fixture
def flawed(tmp_path):
    """Lines 1 to 25 are empty, and 56 and 87 are bad."""
    return write(tmp_path / "a.jsonl", [*[""] * 25, *TEXTS[:30], b"{", *TEXTS[30:], {"body": "a"}])


@pytest.mark.parametrize(("pods", "allowed", "line"), [(1, 0, 56), (1, 1, 87), (5, 0, 56), (5, 1, 56)])
def test_a_bad_record_past_the_allowance_ends_the_run(stage, flawed, pods, allowed, line):
    result = stage(raw=[flawed], pods=pods, max_bad_records=allowed)
    assert (result.code, result.made) == (FATAL, None)
    assert result.err.startswith(f"pilothouse: invalid configuration: {flawed}, line {line}, ")
    assert result.err.endswith(f"raising training.data.maxBadRecords, which is {allowed}\n")


def test_allowed_bad_records_are_left_out_and_named(stage, tokenizer, flawed):
    result = stage(raw=[flawed], pods=5, max_bad_records=2)
    assert tokens(result) == expected(tokenizer)
    assert f"left out as bad: {flawed}, line 56, is not one JSON value" in result.out
    assert f"left out as bad: {flawed}, line 87, has no 'text'" in result.out
    assert result.out.count("left out as empty: ") == prepared.MAX_NOTES
    assert "result: 2 records left out as bad\npilothouse: result: 25 records left out as empty" in result.out


def test_a_note_may_quote_what_cannot_be_printed(stage, tmp_path):
    result = stage(raw=[write(tmp_path / "a.jsonl", [{"\ud83d": 1}, *TEXTS])], max_bad_records=1)
    assert r"line 1, has no 'text', only \ud83d;" in result.out


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "in all 2 records cannot be read"), ({"max_bad_records": 2, "sequence_length": 9999}, "too few for a seq")],
)
def test_prepared_data_is_checked_again_for_a_stricter_run(stage, flawed, settings, message):
    assert stage(raw=[flawed], max_bad_records=2).code == 0
    result = stage(raw=[flawed], **settings)
    assert result.code == FATAL
    assert message in result.err


@pytest.mark.parametrize("content", [b"", b"\n\n", ["Too short."]])
def test_a_source_without_a_sequence_of_text_is_refused(stage, corpus, tmp_path, content):
    result = stage(raw=[corpus, write(tmp_path / "b.jsonl", content)])
    assert result.code == FATAL
    assert f"{tmp_path}/b.jsonl has " in result.err
    assert "too few for a sequence of 32" in result.err


def test_a_folder_that_cannot_be_written_is_refused(stage, corpus):
    result = stage(raw=[corpus], into=corpus / "below-a-file")
    assert result.code == FATAL
    assert "check training.finetune.folder" in result.err


@pytest.mark.parametrize("flaw", ["absent", "only a config", "damaged", "too large"])
def test_an_unusable_tokenizer_is_refused(stage, corpus, tmp_path, flaw):
    folder = word_tokenizer(tmp_path / "t", 99)
    if flaw == "damaged":
        write(folder / "tokenizer.json", [{"added_tokens": [], "model": {"type": "Other"}}])
    elif flaw != "too large":
        shutil.rmtree(folder)
    if flaw == "only a config":
        write(folder / "config.json", (TOKENIZER / "config.json").read_bytes())
    result = stage(raw=[corpus], tokenizer=folder, vocab=98)
    assert result.code == FATAL
    assert str(folder) in result.err
    assert ("has 99 tokens, and the model only 98" if flaw == "too large" else "training.data.tokenizer") in result.err
