"""The data stage on raw text: its speed beside the tokenizer's own batch call, and its memory as the input grows."""

import contextlib
import io
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from typing import Any

from harness import Figure, seconds

from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import render
from pilothouse_pod.data import raw, stage
from pilothouse_pod.data.files import find_sources
from pilothouse_pod.data.job import Job
from pilothouse_pod.records import jsonform
from pilothouse_pod.spec.run import Run

INSTALLED = Path(__file__).resolve().parent.parent / ".tools/smollm2"  # by `make test`
MODEL = str(INSTALLED) if (INSTALLED / ".complete").exists() else "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZE_BYTES = 10 * 10**6
ROUNDS = 7
SPEED = 0.8  # of the tokenizer's
_BATCH = 1000  # texts, as `datasets` gives a tokenizer
# A small process in between, because a child's peak starts from the size of its parent.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def write_corpus(path: Path, size_bytes: int, paragraphs: int) -> list[str]:
    """English from Python's own manual, with this many paragraphs in each record."""
    known, draw = [each for text in topics.values() for each in text.split("\n\n") if each.strip()], Random(0)
    texts = []
    with path.open("w") as file:
        while size_bytes > 0:
            texts.append("\n\n".join(draw.choices(known, k=paragraphs)))
            size_bytes -= file.write(json.dumps({"text": texts[-1]}) + "\n")
    return texts


def run_of(corpus: Path) -> Run:
    values = {"training.data.raw": [str(corpus)], "training.data.tokenizer": MODEL}
    run = render(request_for("smoke", "local").with_values(values | {"training.finetune.folder": f"{corpus}.out"})).run
    assert run.model
    return replace(run, model=replace(run.model, vocab=2**16))  # the smoke model's own is too small for the tokenizer


def speed(folder: Path, paragraphs: int) -> Figure:
    texts = write_corpus(corpus := folder / "speed.jsonl", SIZE_BYTES, paragraphs)
    run, counts = run_of(corpus), set[int]()
    tokenizer: Any = stage.load_tokenizer(run)

    def ours() -> None:
        job = Job(run=run, folder=Path(tempfile.mkdtemp(dir=folder)), sources=find_sources(run))
        with contextlib.redirect_stdout(io.StringIO()):
            counts.add(sum(part.tokens - part.records for part in raw.tokenise(job, tokenizer, tokenizer.eos_token_id)))

    def alone() -> None:
        """Its fastest call, on texts that are in memory, with nothing taken out of the results but their lengths."""
        batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
        encodings = itertools.chain.from_iterable(map(tokenizer.backend_tokenizer.encode_batch_fast, batches))
        counts.add(sum(map(len, encodings)))

    pairs = [(seconds(ours), seconds(alone)) for _ in range(ROUNDS)]
    (tokens,) = counts  # both sides made as many
    ours_s, alone_s = (statistics.median(side) for side in zip(*pairs, strict=True))
    speeds = sorted(theirs / mine for mine, theirs in pairs)
    detail = (
        f"{alone_s / ours_s:.2f} of its speed (pairs: {speeds[0]:.2f} to {speeds[-1]:.2f}): "
        f"{tokens / ours_s / 1e6:.2f} against {tokens / alone_s / 1e6:.2f} million tokens/s"
    )
    name = f"time to tokenise records of {SIZE_BYTES // len(texts):,} bytes, against the tokenizer's batch call"
    return Figure(name, ours_s / alone_s, "x", 1 / SPEED, detail)


def peak_mb(folder: Path, size_bytes: int) -> float:
    """Of the stage's whole program."""
    write_corpus(corpus := folder / f"memory-{size_bytes}.jsonl", size_bytes, 20)
    (folder / "run.json").write_bytes(jsonform.dump(run_of(corpus)))
    pod = [f"PILOTHOUSE_RUN_FILE={folder}/run.json", f"PILOTHOUSE_OUTPUT_DIR={folder}"]
    pod += ["JOB_UUID=bench", "JOB_COMPLETION_INDEX=0", "NNODES=1"]
    peak = int(subprocess.check_output([sys.executable, "-c", _PEAK, "env", *pod, sys.executable, stage.__file__]))
    return peak / (10**6 if sys.platform == "darwin" else 10**6 / 1024)


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory() as name:
        figures = [speed(Path(name), paragraphs) for paragraphs in (20, 2)]
        small, large = (peak_mb(Path(name), size) for size in (SIZE_BYTES, 10 * SIZE_BYTES))
    detail = f"{large:.0f} MB for {SIZE_BYTES // 10**5} MB of text, against {small:.0f} MB"
    return [*figures, Figure("peak memory at ten times the input", large / small, "x", 1.1, detail)]
