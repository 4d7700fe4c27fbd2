"""The whole data stage, from the file to the .bin: its time beside two peers, and its memory as the input grows.

The peers are not installed with Pilothouse. PILOTHOUSE_BENCH_PREPROCESS names Megatron-LM's tools/preprocess_data.py,
in its checkout, and PILOTHOUSE_BENCH_DATATROVE a Python that has datatrove.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet
from harness import Figure

from pilothouse.local import library
from pilothouse.local.bridge import STANDINS
from pilothouse_pod.data import stage
from pilothouse_pod.data.job import cores
from pilothouse_pod.records import contamination, jsonform, prepared, task_inputs
from pilothouse_pod.spec.run import STREAM, Artifacts, Data, Evaluation, Finetune, Model, Platform, Run

TOOLS = Path(__file__).resolve().parent.parent / ".tools"  # as `make test` installs them
MODEL = str(TOOLS / "smollm2")
SIZE_BYTES, CHARACTERS = 200 * 10**6, 4000
EXAMPLES, COPIED_EXAMPLES = 25_000, 100
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import readers
from datatrove.pipeline.tokens import MegatronDocumentTokenizer
folder, kind, out, model, cores = sys.argv[1:]
reader = (readers.JsonlReader if kind == "jsonl" else readers.ParquetReader)(folder)
writer = MegatronDocumentTokenizer(out, tokenizer_name_or_path=f"{model}/tokenizer.json", eos_token="<|endoftext|>")
LocalPipelineExecutor([reader, writer], tasks=int(cores), logging_dir=f"{out}/logs", start_method="fork").run()
"""


def texts(size_bytes: int, characters: int) -> Iterator[str]:
    """The installed packages' Python and Markdown, none of it twice: a tokenizer caches the words that it has met."""
    folders = (Path(sysconfig.get_path("purelib")), TOOLS / "bridge", Path(sysconfig.get_path("stdlib")))
    for path in (path for folder in folders for path in sorted(folder.rglob("*")) if path.suffix in (".py", ".md")):
        text = path.read_text(errors="replace") if path.is_file() else ""
        yield from filter(str.strip, (text[start : start + characters] for start in range(0, len(text), characters)))
        size_bytes -= len(text)
        if size_bytes < 0:
            return


def write_corpus(folder: Path, kind: str, records: Sequence[object]) -> Path:
    """In a file for each core, since datatrove shares out only whole files."""
    folder.mkdir()
    for n in range(cores()):
        share = records[n :: cores()]
        if kind == "jsonl":
            (folder / f"{n}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in share))
        else:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(share), folder / f"{n}.parquet", 1000)
    return folder


def timed(argv: Sequence[object], env: dict[str, str]) -> tuple[float, float]:
    """The seconds, and the peak of the memory that the program and its children hold together, in MB."""
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen([*map(str, argv)], env=os.environ | env, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            try:
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.05)
        log.seek(0)
        assert not process.returncode, log.read().decode()[-3000:]
    return time.perf_counter() - began, peak / 1e6


def ours(corpus: Path, *, chat: bool = False, examples: Sequence[str] = ()) -> tuple[float, float, int]:
    """As `timed`, and the tokens."""
    out = Path(tempfile.mkdtemp(dir=corpus.parent))
    shutil.copytree(TOOLS / "wheels/fast", out / ".tools")
    model = Model(name="", family="", vocab=2**16, layers=1, hidden=1, ffn=1, heads=1, total_params=1, active_params=1)
    data = Data(chat=(str(corpus),)) if chat else Data(raw=(str(corpus),), held_out=0.001)
    platform = Platform(name="local", gpu="", gpu_name="", gpus_per_node=1)
    run = Run(name="bench", engine="bridge", platform=platform, model=model, gpus=1, nodes=1, gpus_per_node=1)
    run = replace(run, data=replace(data, tokenizer=MODEL, order=STREAM), finetune=Finetune(folder=str(out)))
    if examples:
        run = replace(run, evaluation=Evaluation(tasks=("bench",)), artifacts=Artifacts(folder=str(out)))
        task_inputs.tasks_folder(run).mkdir(parents=True)
        lines = (json.dumps({"task": "bench", "text": text}) + "\n" for text in examples)
        task_inputs.examples_file(run).write_text("".join(lines))
    (out / "run.json").write_bytes(jsonform.dump(replace(run, sequence_length=8192)))
    pod = {"PILOTHOUSE_RUN_FILE": f"{out}/run.json", "PILOTHOUSE_OUTPUT_DIR": str(out), "JOB_UUID": "bench"}
    measured = timed([sys.executable, stage.__file__], pod | {"JOB_COMPLETION_INDEX": "0", "NNODES": "1"})
    made = prepared.read(out)
    assert made
    if examples:
        (entry,) = json.loads((out / contamination.FILE).read_bytes())["entries"]
        assert entry["examples_found"] >= COPIED_EXAMPLES, entry
    return *measured, sum(part.tokens for part in made.parts)


def peers(corpus: Path, kind: str, tokens: int) -> dict[str, float]:
    """The seconds of each that can read this kind of file. Each must have made as many tokens as we did."""
    commands: dict[str, tuple[list[object], dict[str, str]]] = {}
    out = Path(tempfile.mkdtemp(dir=corpus.parent))
    if python := os.environ.get("PILOTHOUSE_BENCH_DATATROVE"):
        commands["datatrove"] = [python, "-c", DATATROVE, corpus, kind, out, MODEL, cores()], {}
    if kind == "jsonl" and (script := os.environ.get("PILOTHOUSE_BENCH_PREPROCESS")):
        joined = corpus.with_suffix(".jsonl")
        joined.write_bytes(b"".join(path.read_bytes() for path in sorted(corpus.iterdir())))
        flags = [f"--input={joined}", f"--output-prefix={out}/all", f"--workers={cores()}", "--append-eod"]
        flags += ["--tokenizer-type=HuggingFaceTokenizer", f"--tokenizer-model={MODEL}"]
        path = os.pathsep.join(map(str, (STANDINS, Path(script).parent.parent, library.folder())))
        commands["preprocess_data.py"] = [sys.executable, script, *flags], {"PYTHONPATH": path}
    times = {}
    for name, (argv, env) in commands.items():
        times[name] = timed(argv, env)[0]
        made = sum(path.stat().st_size for path in out.glob("*.bin")) / 2
        # datatrove reads tokenizer.json as it is, and transformers leaves out its rule for digits.
        assert abs(made / tokens - 1) < 0.01, f"{name} made {made} tokens, and we {tokens}"
        shutil.rmtree(out)
        out.mkdir()
    return times


def cost_of_contamination(corpus: Path, documents: Sequence[str]) -> Figure:
    """About as many examples as MMLU and HellaSwag have. They are random words of the corpus, which gains a few."""
    draw = random.Random(0)
    words = " ".join(documents[::50]).split()
    examples = [" ".join(draw.choices(words, k=50)) for _ in range(EXAMPLES)]
    (corpus / "copies.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in examples[:COPIED_EXAMPLES])
    )

    def cpu_s(given: Sequence[str]) -> float:
        before = os.times()
        ours(corpus, examples=given)
        return sum(os.times()[2:4]) - sum(before[2:4])

    plain, checked = map(min, zip(*((cpu_s(()), cpu_s(examples)) for _ in range(2)), strict=True))
    detail = f"{checked:.1f} against {plain:.1f} CPU seconds"
    return Figure("cost of the stage with the search for examples", checked / plain, "x", 1.5, detail)


def measure() -> list[Figure]:
    figures, records = [], [{"text": text} for text in texts(SIZE_BYTES, CHARACTERS)]
    with tempfile.TemporaryDirectory() as name:
        for kind in ("jsonl", "parquet"):
            corpus = write_corpus(Path(name, kind), kind, records)
            seconds, peak_mb, tokens = ours(corpus)
            speed = f"{seconds:.1f} s for {tokens / 1e6:.0f} million tokens on {cores()} cores"
            if times := peers(corpus, kind, tokens):
                detail = "; ".join([speed, *(f"{peer} {its_s:.0f} s" for peer, its_s in times.items())])
                figures.append(
                    Figure(f"time for {kind}, against the faster peer", seconds / min(times.values()), "x", 0.1, detail)
                )
            else:
                figures.append(
                    Figure(f"time for {kind}; bench_data.py says what the peers need", seconds, "s", None, speed)
                )
            small_mb = ours(write_corpus(Path(name, f"small-{kind}"), kind, records[::10]))[1]
            detail = f"{peak_mb:.0f} MB against {small_mb:.0f} MB"
            figures.append(Figure(f"peak memory at ten times the {kind}", peak_mb / small_mb, "x", 1.2, detail))
        figures.append(cost_of_contamination(Path(name, "jsonl"), [each["text"] for each in records]))
        short = [{"text": text} for text in texts(SIZE_BYTES // 2, CHARACTERS // 20)]
        pairs = [{"prompt": each["text"][:300], "completion": each["text"][300:]} for each in records[::10]]
        for label, found, chat in (("records of 200 characters", short, False), ("chat", pairs, True)):
            seconds, _, tokens = ours(write_corpus(Path(name, label), "jsonl", found), chat=chat)
            figures.append(
                Figure(f"speed on {label}", tokens / seconds / 1e6, "million tokens/s", None, f"{seconds:.1f} s")
            )
    return figures
