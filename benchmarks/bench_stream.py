"""The data's stream: its start and its memory on sparse files, and its reads beside those of Megatron's loader.

The comparison needs two mounts of one bucket by gcsfuse, in PILOTHOUSE_BENCH_MOUNT and PILOTHOUSE_BENCH_OTHER_MOUNT,
and in PILOTHOUSE_BENCH_REQUESTS a file to which the bucket's server adds a line for each request.
"""

import array
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
from harness import Figure

from pilothouse.local import library
from pilothouse.local.bridge import STANDINS
from pilothouse_pod.data import run_order
from pilothouse_pod.data.stream import Stream
from pilothouse_pod.data.token_files import OPEN_FILES
from pilothouse_pod.records import corpus
from pilothouse_pod.spec.run import STREAM, Data, Platform, Run

LENGTH, BATCH, REPLICAS = 8192, 2048, 64  # so a rank reads 32 sequences a step
SPARSE_DOCUMENTS = 1_500_000  # of 1,000 tokens on average, so 10,000 parts have 15T
BUCKET_PARTS, BUCKET_DOCUMENTS, BUCKET_STEPS = 16, 64_000, 16


def write_part(prefix: Path, documents: int) -> None:
    lengths = numpy.random.default_rng(0).lognormal(6.41, 1, documents).astype("<i4") + 1
    Path(f"{prefix}.idx").write_bytes(corpus.index_of(array.array("i", lengths.tobytes()), 4))
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(4 * int(lengths.sum()))


def stream_of(folder: str, parts: int) -> tuple[Run, Stream]:
    data = Data(paths=tuple(f"{folder}/{n}" for n in range(parts)), order=STREAM, held_out=0.001)
    platform = Platform(name="local", gpu="", gpu_name="", gpus_per_node=1)
    run = Run(name="bench", engine="bridge", platform=platform, gpus=1, nodes=1, gpus_per_node=1, data=data)
    run = replace(run, global_batch_size=BATCH, micro_batch_size=1, sequence_length=LENGTH)
    stream = Stream(run_order.orders(run, None, None).training)
    stream.load_windows(0)
    return run, stream


def on_sparse_files(folder: str, parts: int) -> dict[str, float]:
    began = time.perf_counter()
    _, stream = stream_of(folder, parts)
    stream.sequences(1, 0, BATCH // REPLICAS)
    first_s = time.perf_counter() - began
    for step in range(2, 400):  # into the fourth window
        stream.sequences(step, 0, BATCH // REPLICAS)
    peak_mb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000
    return {"first_s": first_s, "peak_mb": peak_mb, "open_files": len(os.listdir("/proc/self/fd"))}


def our_batches(folder: str) -> Iterator[Any]:
    from pilothouse_pod.engines.bridge.streaming import micro_batches

    run, stream = stream_of(folder, BUCKET_PARTS)
    return micro_batches(stream, iter(range(1, BUCKET_STEPS + 1)), run, rank=0, replicas=REPLICAS)


def megatrons_batches(folder: str) -> Iterator[Any]:
    """As Megatron-Bridge builds it, with the presets' 8 workers. Its index is on the local disk, which favours it."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from torch.utils.data import DataLoader

    # With equal weights the parts would take turns, and every 64th sample would be of the same one.
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=LENGTH,
        blend=([f"{folder}/{n}" for n in range(BUCKET_PARTS)], [1 + n / 97 for n in range(BUCKET_PARTS)]),
        split="9999,10,0",
        tokenizer=types.SimpleNamespace(vocab_size=99, eod=2, pad=-1, unique_identifiers={}, special_tokens_dict={}),
        path_to_cache=tempfile.mkdtemp(dir=os.getcwd()),
        mid_level_dataset_surplus=1.0,
        **dict.fromkeys(
            ("reset_position_ids", "reset_attention_mask", "create_attention_mask", "eod_mask_loss"), False
        ),
    )
    dataset = BlendedMegatronDatasetBuilder(GPTDataset, [BUCKET_STEPS * BATCH, 99, 0], lambda: True, config).build()[0]
    return iter(
        DataLoader(dataset, batch_sampler=[[n] for n in range(0, BUCKET_STEPS * BATCH, REPLICAS)], num_workers=8)
    )


def on_a_bucket(folder: str, loader: str) -> dict[str, float]:
    def requests() -> int:
        return Path(os.environ["PILOTHOUSE_BENCH_REQUESTS"]).read_bytes().count(b"\n")

    before = requests()
    batches = our_batches(folder) if loader == "ours" else megatrons_batches(folder)
    started, began = requests(), time.perf_counter()
    count = sum(1 for _ in batches)
    return {
        "rate": count / (time.perf_counter() - began),
        "requests": (requests() - started) / count,
        "start": started - before,
    }


def in_a_process(scratch: str, *arguments: object) -> Any:
    env = os.environ | {"PYTHONPATH": f"{STANDINS}{os.pathsep}{library.folder()}"}
    command = [sys.executable, __file__, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command, env=env, cwd=scratch).splitlines()[-1])


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        write_part(Path(folder, "0"), SPARSE_DOCUMENTS)
        for n, ending in itertools.product(range(1, 10_000), ("bin", "idx")):
            os.link(f"{folder}/0.{ending}", f"{folder}/{n}.{ending}")
        one, hundred, many = (in_a_process(folder, "on_sparse_files", folder, parts) for parts in (1, 100, 10_000))
        figures = [Figure("time to the first batch of 15T tokens in 10,000 parts", many["first_s"], "s", 5)]
        memory, files = (
            f"{one[key]:.0f}, {hundred[key]:.0f} and {many[key]:.0f} for 1, 100 and 10,000 parts"
            for key in ("peak_mb", "open_files")
        )
        figures += [
            Figure("a loader's memory at 10,000 parts, against 1", many["peak_mb"] / one["peak_mb"], "x", 1.25, memory),
            Figure("a loader's open files at 10,000 parts", many["open_files"], "files", OPEN_FILES + 16, files),
        ]
        return figures + against_megatron(folder)


def against_megatron(scratch: str) -> list[Figure]:
    if not {f"PILOTHOUSE_BENCH_{name}" for name in ("MOUNT", "OTHER_MOUNT", "REQUESTS")} <= os.environ.keys():
        print("skipping the stream on a bucket: benchmarks/bench_stream.py says what it needs", file=sys.stderr)
        return []
    written, read = (Path(os.environ[f"PILOTHOUSE_BENCH_{name}"], "tokens") for name in ("OTHER_MOUNT", "MOUNT"))
    written.mkdir()
    for n in range(BUCKET_PARTS):
        write_part(written / str(n), BUCKET_DOCUMENTS)
    ours, theirs = (in_a_process(scratch, "on_a_bucket", str(read), loader) for loader in ("ours", "megatron"))
    counts = f"{ours['requests']:.2f} against {theirs['requests']:.1f}; {ours['start']} and {theirs['start']} to start"
    rates = f"{ours['rate']:.1f} against {theirs['rate']:.1f} sequences/s"
    return [
        Figure(
            "requests for a sequence, against Megatron's loader",
            ours["requests"] / theirs["requests"],
            "x",
            0.1,
            counts,
        ),
        Figure("time for a sequence, against Megatron's loader", theirs["rate"] / ours["rate"], "x", 0.5, rates),
    ]


if __name__ == "__main__":
    function, *given = json.loads(sys.argv[1])
    print(json.dumps({"on_sparse_files": on_sparse_files, "on_a_bucket": on_a_bucket}[function](*given)))  # type: ignore[operator]
