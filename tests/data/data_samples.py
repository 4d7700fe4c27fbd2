"""Made-up data files, and runs that read them."""

import bz2
import csv
import gzip
import io
import json
import lzma
from random import Random

import pyarrow
import pyarrow.feather
import pyarrow.parquet

from pilothouse_pod.spec.run import Data, Finetune, Model, Platform, Run
from support import ROOT

TOKENIZER = ROOT / ".tools/smollm2"
BOM = b"\xef\xbb\xbf"
_WORDS = ("the", "pilot", "brings", "a", "ship", "into", "harbour,", "17", "buoys", "café", "港", "🚢", "tide.\nShe")
_SHAPE = {"layers": 1, "hidden": 8, "ffn": 8, "heads": 1, "total_params": 1, "active_params": 1}


def sentences(count, seed=0):
    draw = Random(seed)
    return [f"Log {seed}-{n}: {' '.join(draw.choices(_WORDS, k=draw.randint(3, 30)))}" for n in range(count)]


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def jsonl(records):
    """A string stands for a record with that text, and bytes for a line as it is."""
    rows = ({"text": each} if isinstance(each, str) else each for each in records)
    return b"".join((row if isinstance(row, bytes) else json.dumps(row).encode()) + b"\n" for row in rows)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def write(path, content):
    """Bytes as they are, and records in the form that the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
        return path
    rows = [{"text": each} if isinstance(each, str) else each for each in content]
    if path.suffix in (".parquet", ".arrow", ".feather"):
        table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=7)
    elif path.suffix == ".feather":
        pyarrow.feather.write_feather(table, path, chunksize=7)
    elif path.suffix == ".arrow":
        with pyarrow.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table, 7)
    elif path.suffix in (".csv", ".tsv"):
        path.write_bytes(table_text(rows, "\t" if path.suffix == ".tsv" else ","))
    else:
        compress = {".gz": gzip.compress, ".zst": zstd, ".xz": lzma.compress, ".bz2": bz2.compress}
        path.write_bytes(compress.get(path.suffix, bytes)(jsonl(content)))
    return path


def table_text(rows, delimiter=","):
    writer = csv.DictWriter(
        text := io.StringIO(), dict.fromkeys(key for row in rows for key in row), delimiter=delimiter
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def run_of(folder, *, raw=(), chat=(), vocab=2**17, **settings):
    """`settings` are fields of the run or of its data."""
    data = {"tokenizer": TOKENIZER} | {key: settings.pop(key) for key in list(settings) if hasattr(Data, key)}
    data |= {"tokenizer": str(data["tokenizer"]), "raw": tuple(map(str, raw)), "chat": tuple(map(str, chat))}
    return Run(
        platform=Platform(name="local", gpu="h100", gpu_name="local", gpus_per_node=1),
        model=Model(name="tiny", family="llama", vocab=vocab, **_SHAPE),
        gpus=1,
        nodes=1,
        gpus_per_node=1,
        data=Data(**data),
        finetune=Finetune(folder=str(folder)),
        **{"name": "mine", "engine": "smoke", "steps": 10, "global_batch_size": 2, "sequence_length": 32} | settings,
    )
