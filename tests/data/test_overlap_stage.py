"""The data stage's search for the evaluation's examples."""

import errno
import json
import os
from pathlib import Path

import pytest
from chat_templates import CHATML
from data_samples import BOM, jsonl, run_of, sentences, turns, write

from pilothouse_pod.data import overlap, parts
from pilothouse_pod.data import stage as program
from pilothouse_pod.records import contamination, jsonform, task_inputs
from pilothouse_pod.records.contamination import CLEAN, FOUND, NOT_CHECKED, Findings
from pilothouse_pod.spec.run import STREAM, Artifacts, Evaluation, Validation


def question(task, n):
    return " ".join(f"{task}{n}word{k}" for k in range(12))


def planted(count, copies, seed=0):
    """`copies` has a text by the number of its record."""
    return [f"{text} {copies.get(n, '').upper()}!" for n, text in enumerate(sentences(count, seed), 1)]


@pytest.fixture
def search(stage, tmp_path):
    """Runs the stage with tasks of 20 examples. Its result has `entries`, by task and the last word of the source."""

    def run(tasks=("tides",), fetched=None, **settings):
        settings |= {"evaluation": Evaluation(tasks=tasks), "artifacts": Artifacts(folder=str(tmp_path / "run"))}
        rows = [{"task": task, "text": question(task, n % 20)} for task in fetched or tasks for n in range(21)]
        write(
            task_inputs.examples_file(run_of("/", **{key: settings[key] for key in ("evaluation", "artifacts")})), rows
        )
        result = stage(order=STREAM, **settings)
        assert result.code == 0, result.err
        file = result.output / contamination.FILE
        entries = jsonform.load(Findings, json.loads(file.read_bytes())).entries if file.exists() else ()
        file.unlink(missing_ok=True)
        result.entries = {(each.task, Path(each.source).name): each for each in entries}
        return result

    return run


@pytest.fixture
def searched(monkeypatch):
    """The names of the parts that were read."""
    names, call = [], overlap._Searcher.__call__
    monkeypatch.setattr(overlap._Searcher, "__call__", lambda *given: names.append(given[2].name) or call(*given))
    return names


def places(entry):
    return [(Path(place.file).name, place.record) for place in entry.places]


def statuses(result):
    return {key: entry.status for key, entry in result.entries.items()}


def test_it_names_the_source_file_and_record_in_each_kind_of_file(search, tmp_path):
    two = f"{question('tides', 1)} {question('tides', 2)}"
    write(tmp_path / "web/a.jsonl", BOM + b"\r\n{bad\r\n" + jsonl(planted(30, {7: two})).replace(b"\n", b"\r\n"))
    write(tmp_path / "web/b.parquet", planted(30, {23: question("tides", 1)}, 1))
    write(tmp_path / "web/c.jsonl.zst", planted(30, {30: question("tides", 3), 4: question("knots", 0)}, 2))
    write(tmp_path / "web/d.csv", planted(30, {2: question("tides", 4)}, 3))
    write(tmp_path / "books/a.jsonl", planted(30, {5: question("tides", 5)[:60]}, 4))
    result = search(("tides", "knots"), raw=[tmp_path / "web", tmp_path / "books"], max_bad_records=1)
    entry = result.entries["tides", "web"]
    assert (entry.examples, entry.examples_checked, entry.examples_found, entry.records) == (20, 20, 4, 4)
    assert places(entry) == [("a.jsonl", 9), ("b.parquet", 23), ("c.jsonl.zst", 30), ("d.csv", 2)]
    assert question("tides", 4).startswith(entry.places[3].example)
    assert places(result.entries["knots", "web"]) == [("c.jsonl.zst", 4)]
    assert list(statuses(result).values()) == [FOUND, FOUND, CLEAN, CLEAN]
    assert f"{tmp_path}/web/b.parquet, record 23" in result.out


@pytest.mark.parametrize(("task", "expected"), [("sft", [2, 3]), ("dpo", [2, 3, 4])])
def test_chat_and_pairs_are_searched_as_they_are_learnt(search, tokenizer, tmp_path, task, expected):
    tokenizer.chat_template = CHATML
    pair = {"prompt": turns("Fog?"), "chosen": "Wait.", "rejected": "Sail."}
    copies = (
        {"prompt": turns(question("tides", 0))},
        {"chosen": question("tides", 1)},
        {"rejected": question("tides", 2)},
    )
    chat = write(tmp_path / "chat.jsonl", [pair, *(pair | each for each in copies)])
    result = search(chat=[chat], task=task, sequence_length=256, held_out=0.0)
    assert [record for _, record in places(result.entries["tides", "chat.jsonl"])] == expected


def test_validation_sets_of_text_and_of_chat_are_looked_for_too(search, tmp_path):
    prose = write(tmp_path / "prose.jsonl", [question("prose", n) for n in range(5)])
    talks = write(tmp_path / "talks.jsonl", [{"messages": turns("Fog?", question("talks", n))} for n in range(5)])
    raw = [write(tmp_path / "web.jsonl", planted(30, {3: question("prose", 1), 9: question("talks", 4)}))]
    entries = search((), raw=raw, validation=Validation(sets=(f"prose={prose}", f"talks={talks}"))).entries
    found = {task: (entry.examples, places(entry)) for (task, _), entry in entries.items()}
    assert found == {"validation/prose": (5, [("web.jsonl", 3)]), "validation/talks": (5, [("web.jsonl", 9)])}


def test_pods_share_over_500_parts_and_a_later_release_reads_none_again(search, searched, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "SMALLEST_BYTES", 1)
    monkeypatch.setattr(parts, "_FEWEST_PARTS", 500)
    numbers = range(333, 2001, 7)
    raw = [write(tmp_path / "web.jsonl", planted(2000, {n: question("tides", n % 9) for n in numbers}))]
    for index in (1, 2):  # the fourth pod never starts
        assert not search(raw=raw, jobset="a", index=index, pods=4).entries
    by_others = len(searched)
    first = search(raw=raw, jobset="a", pods=4)
    (entry,) = first.entries.values()
    assert (entry.records, entry.examples_found) == (len(numbers), 9)
    assert [record for _, record in places(entry)] == list(numbers[:5])
    assert search(raw=raw, jobset="b", pods=4).entries == first.entries
    assert 500 <= len(searched) == len(set(searched)) == pytest.approx(2 * by_others, abs=2)


@pytest.mark.parametrize("tasks", [(), ("tides",)])
def test_a_restart_looks_at_no_file_whatever_has_changed(search, searched, tmp_path, monkeypatch, tasks):
    raw = [write(tmp_path / "web.jsonl", planted(30, {3: question("tides", 0)}))]
    first, listed = search(tasks, raw=raw, jobset="a"), []
    monkeypatch.setattr(program, "find_sources", listed.append)
    again = [search(("tides", "knots"), raw=raw, jobset="a", index=index, pods=2) for index in (1, 0)]
    assert (again[1].entries, listed, len(searched)) == (first.entries, [], len(tasks))


def test_a_new_file_has_only_its_own_part_searched(search, searched, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "SMALLEST_BYTES", 4096)
    for n in range(1, 41):
        write(tmp_path / f"web/{n:02}.jsonl", planted(100 if n % 10 == 5 else 10, {7: question("tides", n % 20)}, n))
    search(raw=[tmp_path / "web"])
    before = len(searched)
    write(tmp_path / "web/00.jsonl", planted(20, {2: question("tides", 0)}))
    (entry,) = search(raw=[tmp_path / "web"]).entries.values()
    assert before > 10 and len(searched) == before + 1
    assert (entry.records, places(entry)[:2]) == (41, [("00.jsonl", 2), ("01.jsonl", 7)])


def test_tasks_added_later_are_checked_and_leave_the_prepared_data_as_it_was(search, searched, tmp_path):
    raw = [write(tmp_path / "web.jsonl", planted(30, {3: question("knots", 0)}))]
    plain = search((), raw=raw)
    files = {path: path.stat().st_mtime_ns for path in plain.folder.iterdir()}
    assert (plain.entries, searched) == ({}, [])
    assert statuses(search(raw=raw)) == {("tides", "web.jsonl"): CLEAN}
    later = search(("tides", "knots"), raw=raw)
    assert list(statuses(later).values()) == [CLEAN, FOUND]
    assert (later.made, files) == (plain.made, {path: path.stat().st_mtime_ns for path in plain.folder.iterdir()})


def test_what_could_not_be_checked_is_never_clean_and_stops_nothing(search, tmp_path, monkeypatch):
    web, books = (write(tmp_path / name, sentences(30, name)) for name in ("web.jsonl", "books.jsonl"))
    assert set(statuses(search(fetched=["other"], raw=[web])).values()) == {NOT_CHECKED}
    assert list(statuses(search(("tides", "knots"), fetched=["knots"], raw=[web])).values()) == [NOT_CHECKED, CLEAN]

    def fail_on_books(searcher, job, part, call=overlap._Searcher.__call__):
        if part.source:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return call(searcher, job, part)

    with monkeypatch.context() as patch:
        patch.setattr(overlap._Searcher, "__call__", fail_on_books)
        assert list(statuses(search(raw=[web, books], jobset="a")).values()) == [CLEAN, NOT_CHECKED]
    result = search(raw=[web, books], jobset="b")
    assert list(statuses(result).values()) == [CLEAN, CLEAN]
    next(result.folder.parents[1].glob(".overlap/found-by-b-*")).unlink()  # as if it had been cut short
    write(web, sentences(31))  # the run keeps the tokens that it has
    assert list(statuses(search(raw=[web, books], jobset="b")).values()) == [NOT_CHECKED, NOT_CHECKED]


def test_too_many_examples_are_counted_as_not_looked_for(search, tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "MOST_CHARACTERS", 12 * len(question("tides", 0)))
    raw = [write(tmp_path / "web.jsonl", planted(30, {3: question("knots", 0)}))]
    entries = search(("tides", "knots"), raw=raw).entries.values()
    assert [(each.examples, each.examples_checked, each.examples_found) for each in entries] == [(20, 6, 0), (20, 6, 1)]


@pytest.mark.thorough
def test_worker_processes_find_the_same(search, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "SMALLEST_BYTES", 2000)
    monkeypatch.setattr(parts, "WORKERS_FROM_BYTES", 0)
    monkeypatch.setattr(parts, "cores", lambda: 2)
    raw = [write(tmp_path / "web.jsonl", planted(200, {150: question("tides", 0)}))]
    assert places(search(raw=raw).entries["tides", "web.jsonl"]) == [("web.jsonl", 150)]
