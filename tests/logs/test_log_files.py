import codecs
import gzip
import io
import lzma
import random
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilothouse.errors import InputError
from pilothouse.logs import files
from pilothouse.logs.lines import MAX_LINE_BYTES
from pilothouse.text import printable

TEXT = "".join(f"line {number} é\n" for number in range(300))
FORMS = {
    "plain": TEXT.encode(),
    "no last newline": TEXT.encode()[:-1],
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 with no mark": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "colour": TEXT.replace("line", "\x1b[1;32mline\x1b[0m").encode(),
    "from a web page": TEXT.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip of utf-16": gzip.compress(TEXT.encode("utf-16")),
    "two gzips": gzip.compress(TEXT.encode()[:1000]) + gzip.compress(TEXT.encode()[1000:]),
}


def read(tmp_path, data):
    path, warnings = tmp_path / "my run.log", []
    path.write_bytes(data)
    return b"".join(files.read_chunks(path, warnings.append)).decode().splitlines(), warnings


def from_standard_input(data, warn, block_bytes=files.BLOCK_BYTES):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        patch.setattr(files, "BLOCK_BYTES", block_bytes)
        return list(files.read_chunks("-", warn))


@pytest.mark.parametrize("form", FORMS)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == (TEXT.splitlines(), [])


@given(st.sampled_from(sorted(FORMS)), st.integers(1, 700))
def test_where_blocks_are_cut_makes_no_difference(form, size):
    chunks = from_standard_input(FORMS[form], pytest.fail, size)
    assert b"".join(chunks).decode() == TEXT
    assert all(chunk.endswith(b"\n") for chunk in chunks)


@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"\xff\xfe\0\0", FORMS["gzip"][:40]]), st.binary(max_size=200))
def test_any_bytes_are_read_as_lines_or_refused(head, rest):
    try:
        assert all(chunk.endswith(b"\n") for chunk in from_standard_input(head + rest, lambda _: None))
    except InputError as error:
        assert "binary" in str(error) or "archive" in str(error)


def test_a_gzip_that_was_cut_short_gives_its_first_part(tmp_path):
    lines, warnings = read(tmp_path, FORMS["gzip"][:-200])
    assert len(lines) > 100
    assert lines[:100] == TEXT.splitlines()[:100]
    assert "cut short" in warnings[0]


def test_a_gzip_with_a_wrong_checksum_is_still_read(tmp_path):
    lines, warnings = read(tmp_path, FORMS["gzip"][:-8] + bytes(8))
    assert lines[:100] == TEXT.splitlines()[:100]
    assert "damaged" in warnings[0]


def test_a_line_past_the_limit_is_cut_and_the_rest_of_the_log_is_read(tmp_path):
    lines, warnings = read(tmp_path, b"first\n" + b"x" * (3 * MAX_LINE_BYTES) + b"\nlast\n")
    assert [len(line) for line in lines] == [5, MAX_LINE_BYTES, 4]
    assert "1,048,576 bytes" in warnings[0]


def zipped():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("run.log", TEXT)
    return data.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [(zipped(), "zip archive"), (lzma.compress(b"x"), "xz archive"), (random.Random(1).randbytes(5000), "binary")],
    ids=["zip", "xz", "binary"],
)
def test_what_is_no_text_is_refused_by_its_kind(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data)


def test_a_log_that_was_rotated_under_its_writer_is_text(tmp_path):
    assert read(tmp_path, bytes(5000) + b"\nlast\n")[0][-1] == "last"


def test_terminal_commands_are_not_printable():
    assert printable("a\x1b]0;title\x07\x9b2J\tb") == "a ]0;title  2J\tb"
