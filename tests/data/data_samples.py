"""Made-up data files, and runs that read them."""

import gzip
import json
from random import Random

import pyarrow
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
    elif path.suffix == ".parquet":
        rows = [{"text": each} if isinstance(each, str) else each for each in content]
        pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), path, row_group_size=7)
    else:
        path.write_bytes({".gz": gzip.compress, ".zst": zstd}.get(path.suffix, bytes)(jsonl(content)))
    return path


def run_of(folder, *, raw=(), chat=(), vocab=2**17, **settings):
    """`settings` are fields of the run or of its data."""
    data = {"tokenizer": TOKENIZER} | {key: settings.pop(key) for key in list(settings) if hasattr(Data, key)}
    data |= {"tokenizer": str(data["tokenizer"]), "raw": tuple(map(str, raw)), "chat": tuple(map(str, chat))}
    return Run(
        name="mine",
        platform=Platform(name="local", gpu="h100", gpu_name="local", gpus_per_node=1),
        model=Model(name="tiny", family="llama", vocab=vocab, **_SHAPE),
        gpus=1,
        nodes=1,
        gpus_per_node=1,
        data=Data(**data),
        finetune=Finetune(folder=str(folder)),
        **{"engine": "smoke", "steps": 10, "global_batch_size": 2, "sequence_length": 32} | settings,
    )
