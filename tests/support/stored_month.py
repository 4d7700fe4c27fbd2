"""A made-up run of any size in a bucket that is held in memory, with its checkpoints and its tokenised data.

Unlike the other stand-ins for Cloud Storage, it lists a million objects quickly, in real pages of 1,000.
"""

import bisect
import dataclasses
import json
import random
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy
from tokenizers import Tokenizer, models

from pilothouse_pod.records import checkpoint_records, corpus, data_order, jsonform, prepared, scores
from pilothouse_pod.records.artifact_format import Start, StartId, log_file, timestamp
from pilothouse_pod.spec.flat_settings import settings
from support import made_runs, made_scores
from support.serving import LoopbackServer, QuietHandler

VALIDATE_EVERY, SEGMENT_LINES = 500, 4000


@dataclasses.dataclass(frozen=True)
class Size:
    name: str  # also that of its bucket
    steps: int
    pods: int
    attempts: int
    sources: int
    tasks: int
    scorings: int
    checkpoints: int
    parts: int
    part_documents: int

    @property
    def values(self):
        raw = [word for n in range(self.sources) for word in (round(1 / (n + 1), 4), f"/text/source-{n}")]
        return {
            "queue": "a4x",
            "artifacts": {"bucket": self.name},
            "workload": {"gpus": 4 * self.pods},
            "volumes": {"mounts": ["gs://text:/text"]},
            "training": {
                "mode": "train",
                "schedule": "wsd",
                "steps": self.steps + self.steps // 4,
                "globalBatchSize": 8 * self.pods,
                "data": {"raw": raw, "tokenizer": "/text/tokenizer"},
                "validation": {"interval": VALIDATE_EVERY},
                "checkpoint": {"interval": self.steps // self.checkpoints, "keep": -1},
                "evaluation": {"tasks": [f"task_{n}" for n in range(self.tasks)]},
            },
        }


class MemoryBucket(LoopbackServer):
    """Only for reading. `objects` maps BUCKET/NAME to the content, or to a size if that is all zeros."""

    request_queue_size, daemon_threads = 128, True

    def __init__(self, objects):
        super().__init__(_Handler)
        self.objects, self.names = objects, sorted(objects)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers = []  # the bytes of each

    def size(self, name):
        return content if isinstance(content := self.objects[name], int) else len(content)

    def page(self, bucket, query):
        prefix, skip, items, folders = f"{bucket}/{query.get('prefix', '')}", len(bucket) + 1, [], []
        at = int(query.get("pageToken") or bisect.bisect_left(self.names, prefix))
        end = bisect.bisect_left(self.names, prefix + "\x7f")
        while at < end and len(items) + len(folders) < 1000:
            name = self.names[at]
            if "delimiter" in query and (slash := name.find("/", len(prefix)) + 1):
                folders.append(name[skip:slash])
                at = bisect.bisect_left(self.names, name[:slash] + "\x7f")
            else:
                items.append({"name": name[skip:], "size": str(self.size(name)), "updated": "2026-01-02T03:04:05.678Z"})
                at += 1
        return {"items": items, "prefixes": folders} | ({"nextPageToken": str(at)} if at < end else {})


class _Handler(QuietHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        bucket, _, rest = url.path.partition("/b/")[2].partition("/")
        if rest == "o":
            return self.answer(200, json.dumps(server.page(bucket, dict(parse_qsl(url.query)))).encode())
        if (name := f"{bucket}/{unquote(rest[2:])}") not in server.objects:
            return self.answer(404, b'{"error": {"code": 404, "message": "no"}}')
        content, size = server.objects[name], server.size(name)
        first, last = self.headers.get("Range", "0-").removeprefix("bytes=").split("-")
        start, end = int(first), min(int(last or size) + 1, size)
        body = bytes(end - start) if isinstance(content, int) else content[start:end]
        if "Range" in self.headers:
            return self.answer(206, body, {"Content-Range": f"bytes {start}-{end - 1}/{size}"})
        return self.answer(200, body)

    def answer(self, status, body, headers=None):
        self.server.answers.append(len(body))
        super().answer(status, body, headers)


def objects_of(size, run, values):
    """For `MemoryBucket`. Every attempt ends in a fault. `values` is the content of the run's values.yaml."""
    noise, (data, order) = random.Random(0), _data(size, run)
    files = data | _checkpoints(size, run) | {"values.yaml": values}
    for attempt in range(size.attempts):
        files |= _attempt(size, run, attempt, noise, {"values.yaml": values, f"files/{data_order.ORDER_FILE}": order})
    for step in range(size.steps, 0, -size.steps // size.scorings):
        record = made_scores.record(step, {task: noise.random() for task in run.evaluation.tasks})
        files[f"{scores.FOLDER}/{scores.record_file(step)}"] = jsonform.dump(record)
    return {f"{run.artifacts.url.removeprefix('gs://')}/{name}": content for name, content in files.items()}


def _attempt(size, run, number, noise, of_first_pod):
    steps, every = size.steps // size.attempts, size.steps // size.checkpoints
    loaded, began = number * steps // every * every, made_runs.T0 + number * (steps + every + 100) * 21
    now, logs = began + 300, {0: [], size.pods - 1: []}
    if loaded:
        logs[0].append((now, f"  successfully loaded checkpoint from /c [ t 0/1 ] at iteration {loaded}"))
    for step in range(loaded + 1, (number + 1) * steps + 1):
        seconds, figures = noise.gauss(20, 0.2), {f"figure_{n}": noise.random() for n in range(10)}
        now += seconds
        loss = 2 + 9 / step**0.4 + noise.gauss(0, 0.01)
        lines = [made_runs.bridge_line(step, run.steps, seconds, loss, run.global_batch_size, figures)]
        if not step % VALIDATE_EVERY:
            lines += made_runs.validation_lines(step, size.values["training"]["data"]["raw"][1::2])
        logs[size.pods - 1] += [(now, line) for line in lines]
        logs[0].append((now, made_runs.step_time_line(seconds)))
        if not step % every:
            logs[0].append((now, f"saving checkpoint at iteration {step} to /c in torch_dist format"))
            logs[0].append((now + 5, f"  successfully saved checkpoint from iteration {step} to /c"))
    stage, files = run.training_stage.name, {}
    start = json.loads(jsonform.dump(Start(pod="", node="", stage=stage, index=0, started_at=began, run=run)))
    ended = jsonform.dump(made_runs.exit_of("failed", now + 9, made_runs.CRASH, number < size.attempts - 1))
    for index in range(size.pods):
        own = {
            "start.json": json.dumps(start | {"pod": f"p-{index}", "node": f"node-{index}", "index": index}).encode()
        }
        own |= {"exit.json": ended} | ({} if index else of_first_pod)
        lines = [f"{timestamp(at)} {text}\n" for at, text in [(began, "[pilothouse] starting"), *logs.get(index, ())]]
        for n, first in enumerate(range(0, len(lines), SEGMENT_LINES)):
            own[log_file(n)] = "".join(lines[first : first + SEGMENT_LINES]).encode()
        folder = StartId(began, stage, index, f"job{number}", f"pod{index}").folder
        files |= {f"{folder}/{name}": content for name, content in own.items()}
    return files


def _checkpoints(size, run):
    """Each has a shard for every GPU."""
    sizes = {f"__{rank}_0.distcp": 2**26 for rank in range(run.gpus)}
    sizes |= dict.fromkeys((".metadata", "metadata.json", "train_state.pt", "run_config.yaml"), 0)
    ledger = checkpoint_records.Ledger(name=run.name, settings=settings(run), has_zeros=True)
    records = f"checkpoints/{checkpoint_records.FOLDER}"
    files = {f"{records}/{checkpoint_records.LEDGER_FILE}": jsonform.dump(ledger)}
    save = json.loads(jsonform.dump(checkpoint_records.Save(step=0, sizes=sizes)))
    for step in range(size.steps, 0, -size.steps // size.checkpoints):
        files |= {f"checkpoints/iter_{step:07}/{name}": length for name, length in sizes.items()}
        files[f"{records}/{checkpoint_records.save_file(step)}"] = json.dumps(save | {"step": step}).encode()
    return files


def _data(size, run):
    """The files, and the record of their order. All parts have the same index."""
    count, folder = size.part_documents, "prepared/data/text-raw-1/digest"
    lengths = numpy.random.default_rng(0).geometric(1 / 1000, count)
    offsets = 4 * (lengths.cumsum() - lengths)
    index = (
        corpus.HEADER.pack(corpus.MAGIC, 1, 4, count, count + 1) + lengths.astype("<i4").tobytes() + offsets.tobytes()
    )
    extent = data_order.Extent(part_documents=count, token_bytes=4, documents=count, tokens=int(lengths.sum()))
    files = {f"{folder}/{prepared.TOKENIZER}": Tokenizer(models.WordLevel({"a": 0}, "a")).to_str().encode()}
    sources, weights = (size.values["training"]["data"]["raw"][n::2] for n in (1, 0))
    by_source = [[] for _ in sources]
    for n in range(size.parts):
        part = f"{folder}/part-{n % size.sources}-{n}"
        files |= {f"{part}.idx": index, f"{part}.bin": 4 * extent.tokens}
        extents = (dataclasses.replace(extent, part=f"{run.artifacts.folder}/{part}"),)
        by_source[n % size.sources].append(data_order.TokenFile(key=str(n), path=f"/text/{n}.jsonl", extents=extents))
    feeds = tuple(data_order.Feed(source=n, file_set=n) for n in range(size.sources))
    shape = {"batch": run.global_batch_size, "length": run.sequence_length}
    order = data_order.DataOrder(
        prepared=f"{run.artifacts.folder}/{folder}",
        file_sets=tuple(data_order.FileSet(seed=n, lanes=256, files=(*own,)) for n, own in enumerate(by_source)),
        periods=(data_order.Period(after_step=0, sources=(*sources,), weights=(*weights,), feeds=feeds, **shape),),
    )
    return files, jsonform.dump(order)
