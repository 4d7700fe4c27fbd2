"""What the data stage takes for the same data, what it holds out, and which prepared data is in use."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy
import pytest
from data_samples import TOKENIZER, run_of, sentences, write

from pilothouse_pod.data import digests, parts, run_order
from pilothouse_pod.data.job import Job
from pilothouse_pod.data.stream import Stream
from pilothouse_pod.records import jsonform, prepared
from pilothouse_pod.records.checkpoint_files import TRACKER
from pilothouse_pod.records.data_order import ORDER_FILE, DataOrder
from pilothouse_pod.records.listing_digest import folder_digest, listing_digest
from pilothouse_pod.spec.run import Artifacts, Checkpoint, Validation
from support.commands import cli

pytestmark = pytest.mark.slow
TEXTS, MORE = sentences(200), sentences(100, seed=1)
STREAM = {"order": "stream", "engine": "bridge", "held_out": 0.1, "validation": Validation(interval=5, batches=100)}
ORDERS = pytest.mark.parametrize("order", [{}, STREAM], ids=["megatron", "stream"])


def tokenised(result):
    """The records that this run of the stage tokenised."""
    assert result.code == 0, result.err
    return sum(int(line.split()[2]) for line in result.out.splitlines() if ": part-" in line)


def epoch(result, tokenizer, split="training", **settings):
    """The documents of a stream's first epoch, in order."""
    order = getattr(run_order.orders(run_of("/", raw=["/"], **STREAM | settings), result.made, None), split)
    stream = Stream(order)
    size = stream.shuffle_of(order.periods[0].feeds[0]).size
    tokens = stream.sequences(1, 0, -(-size // 32))[:, :-1].flatten()[:size]
    return tokenizer.decode(tokens).split("<|endoftext|>")[:-1]


@ORDERS
def test_a_copy_is_the_same_data_and_an_edit_of_the_same_size_and_time_is_not(stage, tmp_path, order):
    path = write(tmp_path / "here/a.jsonl", TEXTS)
    first = stage(raw=[path.parent], **order)
    copied = stage(raw=[shutil.copytree(path.parent, tmp_path / "there", copy_function=shutil.copy)], **order)
    assert (tokenised(first), tokenised(copied)) == (200, 0)
    assert (copied.folder.name, copied.made.blend()) == (first.folder.name, first.made.blend())
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"pilot", b"Pilot"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokenised(stage(raw=[path.parent], **order)) == 200


def test_a_tokenizer_counts_by_its_content(stage, tmp_path):
    path, ignored = write(tmp_path / "a.jsonl", TEXTS), shutil.ignore_patterns("*.safetensors")
    stage(raw=[path])
    assert tokenised(stage(raw=[path], tokenizer=shutil.copytree(TOKENIZER, tmp_path / "copy", ignore=ignored))) == 0


def test_unchanged_files_are_not_read_again(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "PIECE_BYTES", 5000)
    path = write(tmp_path / "a.jsonl", TEXTS)
    first = stage(raw=[path])
    monkeypatch.setattr(digests, "_digest", None)
    assert stage(raw=[path]).made == first.made


@ORDERS
def test_adding_a_file_or_a_source_or_changing_the_weights_tokenises_only_what_is_new(stage, tmp_path, order):
    folder = write(tmp_path / "in/b.jsonl", TEXTS).parent
    stage(raw=[folder], **order)
    write(folder / "a.jsonl", MORE[:60])
    assert tokenised(stage(raw=[folder], **order)) == 60
    other = write(tmp_path / "other.jsonl", MORE[60:])
    assert tokenised(stage(raw=[1, other, 1, folder], **order)) == 40
    last = stage(raw=[9, folder, 1, other], **order)
    assert tokenised(last) == 0
    assert [sum(part.records for part in last.made.parts if part.source == n) for n in (0, 1)] == [260, 40]


@ORDERS
def test_a_removed_file_is_read_no_more(stage, tokenizer, tmp_path, order):
    kept, removed = write(tmp_path / "in/a.jsonl", TEXTS), write(tmp_path / "in/b.jsonl", MORE)
    stage(raw=[kept.parent], **order)
    removed.unlink()
    result = stage(raw=[kept.parent], **order)
    if order:
        assert tokenised(result) == 0
        assert sorted(epoch(result, tokenizer) + epoch(result, tokenizer, "validation")) == sorted(TEXTS)
    else:
        (part,) = result.made.blend()
        assert tokenizer.decode(numpy.fromfile(f"{part}.bin", "<u2")).split("<|endoftext|>")[:-1] == TEXTS


def test_parts_that_were_deleted_are_made_again(stage, tmp_path):
    folder = write(tmp_path / "in/a.jsonl", TEXTS).parent
    for part in stage(raw=[folder]).folder.glob("part-*"):
        part.unlink()
    write(folder / "b.jsonl", MORE)
    assert tokenised(stage(raw=[folder])) == 300


def test_a_link_and_a_copy_are_read_once_and_named(stage, tmp_path):
    folder = write(tmp_path / "in/v1/a.jsonl", TEXTS).parent.parent
    (folder / "latest").symlink_to("v1")
    write(folder / "z (copy).jsonl", TEXTS)
    result = stage(raw=[folder])
    assert tokenised(result) == 200
    assert f"left out as reached twice: {folder}/v1/a.jsonl, {folder}/z (copy).jsonl" in result.out.splitlines()[-1]


def test_the_order_and_what_is_held_out_follow_the_documents_and_not_files_parts_or_pods(
    stage, tokenizer, tmp_path, monkeypatch
):
    whole = stage(raw=[write(tmp_path / "all.jsonl", TEXTS)], **STREAM)
    for n, name in enumerate(("a.csv", "b.parquet", "c.jsonl", "d.jsonl.xz")):
        write(tmp_path / "split" / name, TEXTS[50 * n : 50 * n + 50])
    monkeypatch.setattr(parts, "SMALLEST_BYTES", 1500)
    stage(raw=[tmp_path / "split"], index=2, pods=3, jobset="a", **STREAM)
    split = stage(raw=[tmp_path / "split"], pods=3, jobset="a", **STREAM)
    assert len(split.made.parts) > 5
    assert epoch(split, tokenizer) == epoch(whole, tokenizer) != epoch(whole, tokenizer, seed=1)
    assert epoch(split, tokenizer, "validation") == epoch(whole, tokenizer, "validation")


def test_copies_stay_on_one_side_and_a_new_file_moves_no_document(stage, tokenizer, tmp_path):
    folder = write(tmp_path / "in/b.jsonl", TEXTS).parent
    held = set(epoch(stage(raw=[folder], **STREAM), tokenizer, "validation"))
    write(folder / "a.jsonl", [*MORE, *reversed(TEXTS)])
    later = stage(raw=[folder], into=tmp_path / "elsewhere", **STREAM)
    assert 8 < len(held) < 35
    assert set(epoch(later, tokenizer, "validation")) & set(TEXTS) == held == set(TEXTS) - set(epoch(later, tokenizer))


def checkpoint_of(result, folder, **settings):
    """As a run on that data leaves it after step 3."""
    stream = Stream(run_order.orders(run_of("/", raw=["/"], **STREAM | settings), result.made, None).training)
    order = DataOrder(**vars(stream.order) | {"step": 3, "positions": stream.positions(3)})
    write(folder / "iter_0000003" / ORDER_FILE, jsonform.dump(order))
    write(folder / TRACKER, b"3")
    return Checkpoint(folder=str(folder))


def test_small_data_holds_out_one_document_and_a_run_keeps_that_choice(stage, tokenizer, tmp_path):
    folder, settings = write(tmp_path / "in/a.jsonl", TEXTS[:20]).parent, STREAM | {"held_out": 1e-9}
    first = stage(raw=[folder], **settings)
    held = epoch(first, tokenizer, "validation")
    write(folder / "b.jsonl", MORE)
    checkpoint = checkpoint_of(first, tmp_path / "saves")
    resumed = stage(raw=[folder], checkpoint=checkpoint, into=tmp_path / "elsewhere", **STREAM)
    assert epoch(resumed, tokenizer, "validation") == held and len(held) == 1
    assert "warning: the run began with 1e-09 of its data held out" in resumed.out


def test_two_stages_never_share_a_draft(tmp_path):
    jobs = [Job(run=run_of("/"), folder=tmp_path, jobset_uid=uid, index=n) for uid in "ab" for n in (0, 1)]
    assert len({job.draft("part-0-00000.bin") for job in jobs}) == 4


def test_a_run_of_an_earlier_release_keeps_its_prepared_data_and_a_change_of_it_warns(stage, tmp_path):
    """That release read test.jsonl too, and named its folder as here."""
    paths = [write(tmp_path / "in" / name, texts) for name, texts in (("test.jsonl", MORE), ("train.jsonl", TEXTS))]
    settings = {"raw": [tmp_path / "in"], "separator": "<|im_end|>", "order": "stream", "engine": "bridge"}
    spec = stage(**settings).folder.parent
    listing = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    old = spec / listing_digest(listing, folder_digest(str(TOKENIZER)), [(str(paths[0]), 0)])
    record = {"sources": [str(tmp_path / "in")], "parts": [{"name": "part-0-00000", "records": 300, "tokens": 9999}]}
    write(old / prepared.RECORD, [record])
    write(prepared.pin_file(spec, "old"), old.name.encode())
    write(tmp_path / "saves" / TRACKER, b"3")
    write(tmp_path / "saves/.pilothouse/run.json", [{"release": "old"}])
    resumed = stage(**settings, checkpoint=Checkpoint(folder=str(tmp_path / "saves")))
    assert resumed.folder == old and "warning" not in resumed.out
    write(tmp_path / "in/more.jsonl", TEXTS[:9])
    changed = stage(**settings, checkpoint=Checkpoint(folder=str(tmp_path / "saves")))
    assert changed.folder != old and f"warning: the data is no longer that of {old}" in changed.out


def test_prepared_data_is_removed_only_when_no_run_needs_any_of_it(stage, tmp_path):
    def prepare(name, *raw):
        (tmp_path / name).mkdir(exist_ok=True)
        result = stage(raw=raw, into=tmp_path / "shared", artifacts=Artifacts(folder=str(tmp_path / name)))
        return "/".join(result.folder.parts[-2:])

    def unused(*flags):
        return {
            each["folder"]
            for each in cli("prepared", tmp_path / "shared", "--json", *flags).json
            if not each["used_by"]
        }

    a, b, c = (write(tmp_path / f"{n}.jsonl", texts) for n, texts in enumerate((TEXTS, MORE[:50], MORE[50:])))
    first, replaced, second = prepare("one", a), prepare("two", c), prepare("two", a, b)
    assert unused() == {replaced}
    (tmp_path / "one").rmdir()
    draft = write(tmp_path / "shared/data/smoke-raw-0/unfinished/.part", b"x")
    assert unused() == set()
    os.utime(draft, (0, time.time() - 90_000))
    assert unused("--remove") == {replaced, "smoke-raw-0/unfinished"}
    assert {each["folder"] for each in cli("prepared", tmp_path / "shared", "--json").json} == {first, second}
    (tmp_path / "two").rmdir()
    assert "Removed 2 folders" in cli("prepared", tmp_path / "shared", "--remove").err
    assert not list(tmp_path.glob("shared/data/*/*/*"))


def test_prepared_data_of_format_1_is_never_taken_for_unused_and_opens_as_a_stream(tmp_path):
    spec = shutil.copytree(Path(__file__).with_name("prepared_format_1") / "raw", tmp_path / "data/bridge-raw-0")
    assert "Removed 0 folders" in cli("prepared", tmp_path, "--remove").err
    made = prepared.named_in(spec / prepared.NEWEST)
    stream = Stream(run_order.orders(run_of("/", raw=["/"], sequence_length=5, **STREAM), made, None).training)
    assert [0, 8, 9, 10, 1, 0] in stream.sequences(1, 0, 4).tolist()
    assert json.loads((spec / "a7371d8c8025" / prepared.RECORD).read_text())["format"] == 1
