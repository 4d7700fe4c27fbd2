"""Which files a run reads, and the records in them."""

import bz2
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from data_samples import BOM, jsonl, run_of, sentences, table_text, turns, write, zstd

from pilothouse_pod.data import formats, records
from pilothouse_pod.data.conversations import FIELDS, calls_of, conversation_of
from pilothouse_pod.data.files import (
    COPY,
    OTHER_KIND,
    SPLIT,
    TEMPORARY,
    DataError,
    File,
    describe_left_out,
    find_sources,
)
from pilothouse_pod.data.parts import divide
from pilothouse_pod.spec.run import Artifacts

TEXTS = sentences(40)
CLEAN = jsonl(TEXTS)


def read(path, parts=1, convert=lambda record: records.text_of(record, "text"), columns=("text",)):
    """The good records, and what is said of the bad ones."""
    good, bad = [], []
    for piece in (piece for part in divide([File.at(str(path))], parts) for piece in part):
        found = records.Reader(piece, lambda where, why: bad.append(f"{where}, {why}"), columns).records(convert)
        good += [record for _, record in found]
    return good, list(map(records.by_line, bad))


@pytest.fixture
def tree(tmp_path):
    for name in (
        "b.jsonl",
        "a.TXT",
        "deep/er/c.json.gz",
        "deep/d[1].parquet",
        "README.md",
        "notes.md",
        ".cache/e.jsonl",
    ):
        write(tmp_path / "in" / name, b"x")
    return tmp_path / "in"


@pytest.mark.parametrize(
    ("name", "files", "others"),
    [
        ("b.jsonl", ["b.jsonl"], []),
        ("deep/d[1].parquet", ["deep/d[1].parquet"], []),
        ("", ["a.TXT", "b.jsonl", "deep/d[1].parquet", "deep/er/c.json.gz"], ["notes.md"]),
        ("**", ["a.TXT", "b.jsonl", "deep/d[1].parquet", "deep/er/c.json.gz"], ["notes.md"]),
        ("**/*.json*", ["b.jsonl", "deep/er/c.json.gz"], []),
        ("d*/e?", ["deep/er/c.json.gz"], []),
    ],
)
def test_a_source_is_a_file_a_folder_or_a_pattern(tree, name, files, others):
    (source,) = find_sources(run_of("/out", raw=[f"{tree}/{name}"]))
    assert [file.path for file in source.files] == [f"{tree}/{file}" for file in files]
    assert unread(source) == [f"{tree}/{file}" for file in others]


def test_chat_passes_over_text_files(tree):
    (source,) = find_sources(run_of("/out", chat=[tree]))
    assert unread(source) == [f"{tree}/a.TXT", f"{tree}/notes.md"]


def unread(source, reason=OTHER_KIND):
    return [file.path for file, why in source.left_out if why == reason]


@pytest.mark.parametrize(
    ("reason", "kept", "left_out"),
    [
        (
            SPLIT,
            "data/train-00000-of-00002.jsonl",
            "data/test-00000-of-00001.jsonl data/validation-00000-of-00001.jsonl",
        ),
        (SPLIT, "en/c4-train.00000-of-01024.json", "en/c4-validation.00000-of-00008.json"),
        (SPLIT, "train/0.jsonl", "dev/0.jsonl test/0.jsonl"),
        (SPLIT, "train_sft-0.jsonl", "test_sft-0.jsonl"),
        (SPLIT, "wiki.train.txt", "wiki.test.txt wiki.valid.txt"),
        (SPLIT, "all.jsonl", "test.jsonl"),
        (SPLIT, "contest.jsonl dev.txt src/test/a.txt test.txt train/test_case.txt", ""),
        (SPLIT, "test.jsonl validation.jsonl", ""),
        (TEMPORARY, "part-0.json", "__MACOSX/a.json _temporary/0/part-0.json cache-0f3a.arrow x.tmp/a.json ~$a.csv"),
        (TEMPORARY, "temperature/a.json tmp/a.json", ""),
        (COPY, "a.jsonl b.jsonl.gz", "a.jsonl.gz a.jsonl.xz"),
    ],
)
def test_splits_temporary_files_and_compressed_twins_are_left_out_and_named(tmp_path, reason, kept, left_out):
    for name in f"{kept} {left_out}".split():
        write(tmp_path / name, TEXTS)
    (source,) = find_sources(run_of("/out", raw=[tmp_path]))
    assert [file.path for file in source.files] == [f"{tmp_path}/{name}" for name in kept.split()]
    assert unread(source, reason) == [f"{tmp_path}/{name}" for name in left_out.split()]
    assert all(f"{tmp_path}/{name}" in describe_left_out([source])[0] for name in left_out.split())


def test_a_split_that_is_named_and_a_twin_that_differs_are_read(tmp_path):
    names = ("train.jsonl", "test.jsonl", "more/a.jsonl", "more/a.jsonl.gz")
    for n, name in enumerate(names):
        write(tmp_path / name, TEXTS[n:])
    sources = find_sources(run_of("/out", raw=[tmp_path / each for each in ("train.jsonl", "test.jsonl", "more")]))
    assert [file.path for source in sources for file in source.files] == [f"{tmp_path}/{name}" for name in names]


def test_a_file_of_two_entries_belongs_to_the_narrower(tree):
    outer, inner = find_sources(run_of("/out", raw=[3, tree, 1, tree / "deep"]))
    assert [len(outer.files), len(inner.files)] == [2, 2]
    assert unread(outer, COPY) == [file.path for file in inner.files]


def test_a_folder_that_is_mostly_unreadable_is_refused(tmp_path):
    write(tmp_path / "a.jsonl", TEXTS[:5])
    write(tmp_path / "b.jsonl.lz4", CLEAN)
    with pytest.raises(DataError, match=rf"{len(CLEAN):,} of the .* such as .*/b\.jsonl\.lz4; name its files"):
        find_sources(run_of("/out", raw=[tmp_path]))
    assert find_sources(run_of("/out", raw=[tmp_path / "*.jsonl"]))[0].files


@pytest.mark.parametrize("shared", ["", "prepared"])
@pytest.mark.parametrize("name", ["", "data", "**/*.json*"])
def test_what_runs_write_among_the_data_is_not_data(tmp_path, name, shared):
    mine = write(tmp_path / "data/mine.jsonl", b"x")
    write(tmp_path / shared / "data/smoke-raw-0123abcd/0123/prepared.json", b"x")
    write(tmp_path / shared / "weights/smoke-tiny-0123abcd/config.json", b"x")
    write(tmp_path / "runs/metrics.jsonl", b"x")
    run = run_of(tmp_path / shared, raw=[tmp_path / name], artifacts=Artifacts(folder=f"{tmp_path}/runs"))
    assert [file.path for file in find_sources(run)[0].files] == [str(mine)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["gone.jsonl"], "there is no .*/gone.jsonl"),
        (["*.zst"], r"there is no .*/\*.zst"),
        (["README.md"], "README.md has no data that we read; name its files .jsonl"),
        (["b.jsonl", "a.TXT", "b.jsonl"], "training.data.raw names .*/b.jsonl twice"),
        (["b.jsonl", "b.*"], r"b\.\* has the same data as .*/b.jsonl; list it once"),
        (["deep"], "cannot read .*/deep/link.jsonl: No such file"),
    ],
)
def test_a_source_that_cannot_be_read_is_refused(tree, names, message):
    (tree / "deep/link.jsonl").symlink_to("nowhere")
    with pytest.raises(DataError, match=message):
        find_sources(run_of("/out", raw=[tree / name for name in names]))


@pytest.mark.parametrize(
    ("sizes", "count", "parts"),
    [
        ({"a.jsonl": 90}, 3, [30, 30, 30]),
        ({"a.jsonl": 50, "b.parquet": 50, "c.jsonl": 0}, 4, [25, 25, 25, 25]),
        ({"a.jsonl.gz": 60, "b.txt": 30}, 9, [60, 30]),
        ({"a.jsonl.gz": 1000, "scrap.jsonl.gz": 3}, 2, [1003]),
    ],
)
def test_parts_are_as_even_as_the_files_allow(sizes, count, parts):
    divided = divide([File(name, size, 0) for name, size in sizes.items()], count)
    assert [sum(piece.end - piece.start for piece in part) for part in divided] == parts


ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
SAVED = {
    "plain.jsonl": TEXTS,
    **dict.fromkeys(("a.jsonl.xz", "a.jsonl.bz2", "a.arrow", "a.feather", "a.csv", "a.tsv"), TEXTS),
    "a.jsonl-00000-of-00001": CLEAN,
    "a.jsonl-00002-of-00010.gz": gzip.compress(CLEAN),
    "a.jsonl.gz-00002-of-00010": gzip.compress(CLEAN),
    "joined.jsonl.bz2": bz2.compress(CLEAN[:999]) + bz2.compress(CLEAN[999:]),
    "joined.jsonl.xz": lzma.compress(CLEAN[:999]) + lzma.compress(CLEAN[999:]),
    "array.json": json.dumps(ROWS).encode(),
    "indented-array.json.gz": gzip.compress(BOM + b"\r\n" + json.dumps(ROWS, indent=2).encode() + b"\n"),
    "array-of-texts.json": json.dumps(TEXTS, ensure_ascii=False).encode(),
    "excel.csv": BOM + table_text(ROWS, ";") + b";\r\n\r\n",
    "a.csv.gz": gzip.compress(b"\n" + table_text(ROWS).replace(b"id,text", b"id, text")),
    "capitals.csv": table_text(ROWS).replace(b"id,text", b"ID,Text") + b"  \n",
    "typed.csv": "".join(["id, text\n", *('0, "{}"\n'.format(text.replace('"', '""')) for text in TEXTS)]).encode(),
    "a.jsonl.gz": TEXTS,
    "a.json.zst": TEXTS,
    "a.parquet": ROWS,
    "joined.jsonl.gz": gzip.compress(CLEAN[:999]) + gzip.compress(CLEAN[999:]),
    "joined.jsonl.zst": zstd(CLEAN[:999]) + zstd(CLEAN[999:]),
    "bom.jsonl": BOM + CLEAN,
    "bom-in-each-joined-file.jsonl": BOM + jsonl(TEXTS[:9]) + BOM + jsonl(TEXTS[9:]),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "blank-lines.jsonl": BOM + b"\r\n" + CLEAN.replace(b"\n", b"\n\n \t\r\n"),
    "no-last-newline.jsonl": CLEAN.rstrip(),
    "indented.jsonl": b"  " + CLEAN.replace(b"\n", b" \n\t"),
    "unescaped.jsonl": jsonl(json.dumps({"text": text}, ensure_ascii=False).encode() for text in TEXTS),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_record_is_read_once_however_the_file_is_saved_and_divided(tmp_path, name):
    path = write(tmp_path / name, SAVED[name])
    for parts in (1, 3, 50):
        assert read(path, parts) == (TEXTS, [])


@pytest.mark.parametrize("text", ["a\xa0b", "it’s", " a \n\n", "👩\u200d💻", "\x1b[32ma", "a\u2028b\x85c", "a\ufeffb"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_the_text_itself_is_never_tidied(tmp_path, name, text):
    content = text if name == "a.txt" else json.dumps({"text": text}, ensure_ascii=False)
    assert read(write(tmp_path / name, content.encode())) == ([text], [])


def test_a_part_may_begin_at_any_byte(tmp_path):
    path = write(tmp_path / "a.jsonl", ["a", b"", b"?", "é", b"?"])
    good, bad = read(path, parts=path.stat().st_size)
    assert good == ["a", "é"]
    assert [text.split(", ")[1] for text in bad] == ["line 3", "line 5"]


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("mark", [b"", BOM])
def test_a_short_text_file_is_one_document(tmp_path, mark, ending):
    path = write(tmp_path / "a.txt", mark + "Café\n\nopen\n".encode().replace(b"\n", ending))
    assert read(path) == (["Café\n\nopen\n"], [])


@pytest.mark.parametrize(("ending", "size"), [("\n\n", 2**16), ("\n", 2**20)])
def test_a_long_text_file_is_cut_between_paragraphs_or_else_lines(tmp_path, ending, size):
    line = "x" * 998 + ending
    text = line * (size // 400)
    documents, _ = read(write(tmp_path / "a.txt.gz", gzip.compress(text.encode(), 1)))
    assert "".join(documents) == text
    assert [len(each) for each in documents[:-1]] == [(size // len(line) + 1) * len(line)] * 2


def test_a_bad_byte_in_a_text_file_is_named_by_its_own_line(tmp_path):
    path = write(tmp_path / "a.txt", BOM + "one\ntwo\né\n".encode("cp1252"))
    assert read(path) == ([], [f"{path}, line 3, is not UTF-8 text; save the file as UTF-8"])


@pytest.mark.parametrize(
    ("line", "why"),
    [
        (b'{"text": "a" "b"}', "is not one JSON value (Expecting ',' delimiter at column 14, "),
        (b'{"text": "a"', "is not one JSON value (Expecting ',' delimiter at its end); write one record a line"),
        (b"```json", "is not one JSON value (Expecting value at column 1, '```json')"),
        (b"// exported", "is not one JSON value (Expecting value at column 1, '// exported')"),
        (b'{"text": "a"}\r{"text": "b"}', "ends in CR alone; save the file with LF or CRLF line endings"),
        (b'{"text": "a\tb"}', "is not one JSON value (Invalid control character at column 12, "),
        (b'{"text": "a"}{"text": "b"}', "is not one JSON value (Extra data at column 14, "),
        (b'{"id": 1, "body": "a"}', "has no 'text', only id, body; set training.data.textField"),
        (b'{"text": null}', "has no text in 'text'"),
        (b'{"text": 7}', "has no text in 'text'"),
        (b"[1]", "has no text in 'text'"),
        (b'{"text": "caf\xe9"}', "is not UTF-8 text"),
        (rb'{"text": "\ud83d"}', r"has '\ud83d', which is half of a surrogate pair"),
        pytest.param(b'{"text": ' + b"9" * 5000 + b"}", "is not one JSON value (Exceeds the limit", id="long number"),
        pytest.param(b"[" * 200_000, "is nested too deeply", id="deep"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, line, why):
    path = write(tmp_path / "a.jsonl", [*TEXTS[:30], b"", line, *TEXTS[30:]])
    for parts in (1, 7):
        good, (bad,) = read(path, parts)
        assert good == TEXTS
        assert bad.startswith(f"{path}, line 32, {why}")


def test_an_array_larger_than_what_is_read_at_once_loses_nothing(tmp_path):
    texts = [*sentences(30_000), "long " * 500_000, "last"]
    assert read(write(tmp_path / "a.json", json.dumps(texts).encode()), 3) == (texts, [])


def test_a_row_with_a_bare_comma_is_bad_and_not_cut_short(tmp_path):
    path = write(tmp_path / "a.csv", b"id,text\n1,fine\n2,wind, then rain\n")
    assert read(path)[0] == ["fine"]
    assert read(path)[1][0].startswith(f"{path}, record 2, has 3 fields, and the header 2")


def test_alpacas_input_and_history_and_sharegpts_calls_are_kept():
    alpaca = conversation_of({"instruction": "c", "input": "d", "output": "e", "history": [["a", "b"]]})
    assert (alpaca.messages, alpaca.answers) == (turns("a", "b", "c\n\nd", "e"), [1, 3])
    calls = [{"name": "tide", "arguments": {"port": port}} for port in ("Cork", "Brest")]
    said = [("human", "When?"), ("function_call", json.dumps(calls)), ("observation", "Six"), ("gpt", "At six.")]
    shared = conversation_of({"conversations": [{"from": role, "value": value} for role, value in said]})
    assert (calls_of(shared.messages[1]), shared.answers) == (calls, [1, 3])


def test_a_bad_parquet_record_is_named_by_its_row(tmp_path):
    path = write(tmp_path / "a.parquet", [*TEXTS[:30], {"text": None}, *TEXTS[30:]])
    assert read(path, 4) == (TEXTS, [f"{path}, row 31, has no text in 'text'"])


def test_no_depth_of_nesting_escapes_as_a_traceback(tmp_path):
    head = json.dumps({"messages": turns("a", "b")})[:-1].encode()
    lines = [head + b', "tools": ' + b"[" * depth + b"]" * depth + b"}" for depth in (*range(800, 1000), 200_000)]
    good, bad = read(write(tmp_path / "a.jsonl", lines), convert=conversation_of)
    assert len(good) + len(bad) == len(lines)
    assert {text.split(", ")[2] for text in bad} == {"is nested too deeply"}


def test_a_line_past_the_limit_is_refused_before_it_fills_the_memory(tmp_path):
    path = write(tmp_path / "a.jsonl.zst", zstd(b'"a"\n' + b"x" * (formats.MAX_LINE_BYTES + 1)))
    with pytest.raises(DataError, match="line 2, is longer than the limit of 64 MiB; split it"):
        read(path)


DAMAGED = {
    "cut.json": (json.dumps(ROWS).encode()[:-1], r"\b, record 40, is not JSON \(Expecting ',' or ']' at its end"),
    "two.json": (b'["a"]\n["b"]', "has .* after its array"),
    "latin.json": (b'["caf\xe9"]', "is not UTF-8 text"),
    "latin.csv": (b"text\ncaf\xe9", "is not UTF-8 text"),
    "titled.csv": (b"Harbour log\n" + table_text(ROWS), "begins with Harbour log, and its first line must name"),
    "twice.csv": (b"text,text\na,b", "has the column 'text' twice"),
    "quote.tsv": (b'text\nfine\n"Ahoy" he said', r"\b, record 2, is not CSV"),
    "book.csv": (b"PK\x03\x04", "is a zip file or a workbook"),
    "cut.jsonl.xz": (lzma.compress(CLEAN)[:-30], "cannot be read as xz"),
    "cut.jsonl.bz2": (bz2.compress(CLEAN)[:-30], "cannot be read as bz2"),
    "json.arrow": (CLEAN, "cannot be read as arrow"),
    "utf-16.jsonl": (CLEAN.decode().encode("utf-16"), "is UTF-16; save it as UTF-8"),
    "utf-16.txt": ("plain".encode("utf-16-le"), "is UTF-16 or binary"),
    "gzip.jsonl": (gzip.compress(CLEAN), "is compressed; end its name with .gz"),
    "zstd.txt": (zstd(CLEAN), "is compressed; end its name with .zst"),
    "plain.jsonl.gz": (CLEAN, "cannot be read as gzip"),
    "cut.jsonl.gz": (gzip.compress(CLEAN)[:-30], "cannot be read as gzip"),
    "cut.jsonl.zst": (zstd(CLEAN)[:-30], "cannot be read as zstd"),
    "json.parquet": (CLEAN, "cannot be read as parquet"),
    "empty.parquet": (b"", "cannot be read as parquet"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_or_misnamed_file_is_refused(tmp_path, name):
    content, message = DAMAGED[name]
    with pytest.raises(DataError, match=f"{name} ?{message}"):
        read(write(tmp_path / name, content))


def test_parquet_text_that_is_not_utf8_is_refused(tmp_path):
    column = pyarrow.array([b"caf\xe9"]).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"a\.parquet is not UTF-8 text"):
        read(tmp_path / "a.parquet")


def test_parquet_chat_gains_no_fields_from_other_records(tmp_path):
    def calling(**arguments):
        call = {"function": {"name": "find", "arguments": arguments}}
        return {"messages": [*turns("Where?"), {"role": "assistant", "tool_calls": [call]}]}

    chat = [calling(ship="Ada"), calling(port="Cork"), {"prompt": "a", "completion": "b"}]
    from_parquet, from_json = (
        read(write(tmp_path / name, chat), convert=conversation_of, columns=FIELDS) for name in ("a.parquet", "a.jsonl")
    )
    assert from_parquet == from_json
    calls = [call for message in from_parquet[0][1].messages for call in calls_of(message)]
    assert calls == [{"name": "find", "arguments": {"port": "Cork"}}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("Q", "A"), "id": 7},
        {"messages": json.dumps(turns("Q", "A"))},
        {"messages": turns([{"type": "text", "text": "Q"}], "A")},
        {"messages": [{"role": "User ", "content": "Q"}, {"role": "assistant", "content": "A", "tool_calls": []}]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"prompt": "Q", "completion": "A"},
        {"instruction": "Q", "input": "", "output": "A"},
        {"instruction": "Q", "chosen": "A", "rejected": "B"},
        {"messages": "", "system": "", "prompt": "Q", "completion": "A"},
        {"prompt": turns("Q"), "completion": turns("Q", "A")[1:]},
    ],
)
def test_each_form_of_chat_gives_the_same_messages(record):
    conversation = conversation_of(record)
    assert (conversation.messages, conversation.answers) == (turns("Q", "A"), [1])


@pytest.mark.parametrize(
    ("record", "answers"),
    [
        ({"messages": turns("a", "b", "c", "d")}, [1, 3]),
        ({"system": "Be brief.", "messages": turns("a", "b", "c", "d")}, [2, 4]),
        ({"prompt": turns("a", "b", "c"), "completion": "d"}, [3]),
        ({"messages": [turn | {"weight": int(n > 1)} for n, turn in enumerate(turns("a", "b", "c", "d"))]}, [3]),
    ],
)
def test_the_answers_are_the_assistants_turns_outside_the_prompt(record, answers):
    assert conversation_of(record).answers == answers


@pytest.mark.parametrize(
    ("record", "why"),
    [
        ({"question": "a", "output": "b"}, "or instruction and output; it has question, output"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "has 'c' in its history"),
        ({"conversations": [{"from": "function_call", "value": "tide()"}]}, "as a function_call; it must be JSON"),
        ({"messages": []}, "has no messages"),
        ({"messages": "hello"}, "has 'hello' where a list should be"),
        ({"messages": ["hello"]}, "has 'hello' where a message should be"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "has the role 'narrator'; use system, user"),
        ({"messages": turns("a", None)}, "has no content in the assistant's message"),
        ({"messages": turns([{"type": "image"}], "b")}, "as what the user says; it must be text"),
        ({"prompt": "a", "completion": 4}, "has 4 where a list should be"),
    ],
)
def test_a_record_that_is_no_conversation_is_bad(record, why):
    with pytest.raises(formats.BadRecord, match=why):
        conversation_of(record)
