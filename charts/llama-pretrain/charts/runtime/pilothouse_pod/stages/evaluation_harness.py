"""The process that imports lm-eval: `evaluation_harness.py JOB.json`. It tells of each task by a `Progress` line."""

import ast
import difflib
import glob
import hashlib
import json
import math
import os
import random
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any

from pilothouse_pod.data import formats
from pilothouse_pod.data.files import DataError, File
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.records.scores import Score, edition
from pilothouse_pod.records.task_inputs import Example

PROGRESS = "pilothouse: progress: "
_NOT_OF_THE_TEST = ("dataset_", "metadata", "tag", "task_alias")
_ROOM = 0.7  # of a GPU or of the host's memory, for the weights


@dataclass(frozen=True, kw_only=True)
class Job:
    tasks: tuple[str, ...]
    task_folder: str = ""
    out: str  # for TASK.json with lm-eval's results, or TASK.jsonl with the examples
    model: str = ""  # without one, the tasks' data is only fetched
    chat: bool = False
    trust_code: bool = False
    batches: bool = True
    first_versions: dict[str, str] = field(default_factory=dict)  # of the tasks that the run has a score of
    limit: int = 0  # of the examples of each task


@dataclass(frozen=True, kw_only=True)
class Progress:
    task: str
    done: bool = True  # or else begun
    failure: str = ""
    unknown: bool = False  # lm-eval has no such task
    own: bool = False  # it is from the user's folder
    version: str = ""  # see `Score`
    scores: tuple[Score, ...] = ()


def placement(weight_bytes: int, gpu_bytes: Sequence[int], host_bytes: int) -> dict[str, Any]:
    """lm-eval's arguments. Its `parallelize` spreads the layers over the GPUs, and the rest over the host's memory."""
    if not gpu_bytes or weight_bytes <= _ROOM * gpu_bytes[0]:
        return {"device": "cuda:0" if gpu_bytes else "cpu"}
    limits = {"max_memory_per_gpu": int(_ROOM * min(gpu_bytes)), "max_cpu_memory": int(_ROOM * host_bytes)}
    return {"device": "cuda", "parallelize": True, **limits}


def _model_arguments(job: Job) -> dict[str, Any]:
    import torch

    gpus = [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        host = min(host, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    size = sum(file.stat().st_size for file in Path(job.model).glob("*.safetensors"))
    arguments = {"pretrained": job.model, "batch_size": "auto" if gpus and job.batches else 1}
    return arguments | placement(size, gpus, host) | ({"trust_remote_code": True} if job.trust_code else {})


def main_scores(asked: str, results: dict[str, Any]) -> Iterator[Score]:
    """A group that has a score of its own stands for its members."""
    members = results.get("group_subtasks") or {}

    def leaves(name: str) -> list[str]:
        """lm-eval gives a group of groups, such as mmlu, neither a direction nor shots."""
        return [leaf for member in members.get(name, ()) for leaf in leaves(member)] or [name]

    def under(name: str) -> Iterator[Score]:
        row = results["results"].get(name, {})
        keys = [key for key in row if "," in key and "_stderr," not in key]  # in lm-eval's order, not the task's
        listed = [each["metric"] for each in results["configs"].get(name, {}).get("metric_list", ())]
        key = next((key for metric in listed for key in keys if key.startswith(f"{metric},")), keys[0] if keys else "")
        if not key:
            yield from (score for member in members.get(name, ()) for score in under(member))
            return
        metric, _, kind = key.partition(",")
        value, error = float(row[key]), row.get(f"{metric}_stderr,{kind}")
        if not math.isfinite(value):
            raise ValueError(f"the {metric} of {name} is {value}")
        directions = {results["higher_is_better"].get(leaf, {}).get(metric) for leaf in leaves(name)} - {None}
        yield Score(
            task=name,
            asked=asked,
            metric=metric if kind == "none" else key,
            value=value,
            error=float(error) if isinstance(error, int | float) and math.isfinite(error) else None,
            higher_is_better=directions.pop() if len(directions) == 1 else None,
            examples=row.get("sample_len", 0),
            shots=max(results["n-shot"].get(leaf) or 0 for leaf in leaves(name)),
        )

    inner = {member for each in members.values() for member in each}
    return (score for name in results["results"] if name not in inner for score in under(name))


def _score(job: Job, task: str, version: str, manager: Any, model: Any, arguments: dict[str, Any]) -> tuple[Score, ...]:
    from lm_eval import simple_evaluate
    from lm_eval.utils import handle_non_serializable

    results = simple_evaluate(
        model=model,
        model_args=arguments,
        batch_size=arguments["batch_size"],
        tasks=manager.match_tasks([task]),
        task_manager=manager,
        apply_chat_template=job.chat,
        fewshot_as_multiturn=job.chat,
        limit=job.limit or None,
        log_samples=False,
    )
    stored = json.loads(json.dumps(results, default=handle_non_serializable))
    stored["configs"] = Redactor(os.environ).tree(stored["configs"])  # a task file may hold a token for its data
    first = job.first_versions.get(task)
    Path(job.out, f"{edition(task, version, first)}.json").write_text(json.dumps(stored, indent=1))
    scores = tuple(main_scores(task, results))
    if not scores:
        raise ValueError("it has no metric")
    return tuple(replace(each, task=edition(each.task, version, first), version=version) for each in scores)


def _load(manager: Any, names: list[str]) -> Any:
    """With lm-eval's own seeds: gpqa shuffles its choices as it loads, and the scoring finds that in the cache."""
    import numpy

    random.seed(0)
    numpy.random.seed(1234)
    return manager.load(names)


def _version_of(loaded: dict[str, Any]) -> str:
    """Of all that decides a score, but not of where the files are, their comments or their line ends."""

    def plain(value: Any) -> object:
        if is_dataclass(value):
            return vars(value)
        file = Path(getattr(getattr(value, "__code__", None), "co_filename", ""))
        code = ast.unparse(ast.parse(file.read_bytes())) if file.is_file() and file.is_relative_to(Path.cwd()) else ""
        return [getattr(value, "__name__", type(value).__name__), code]

    digest = hashlib.sha256()
    parts: list[Any] = [[group.aggregate_metric_list for _, group in sorted(loaded["groups"].items())]]
    for _, task in sorted(loaded["tasks"].items()):
        settings = {key: value for key, value in vars(task.config).items() if not key.startswith(_NOT_OF_THE_TEST)}
        parts += [[settings], *(task.dataset or {}).values()]
    for part in parts:
        for each in part:
            digest.update(json.dumps(each, default=plain).encode())
    return digest.hexdigest()[:6]


def _write_examples(job: Job, asked: str, loaded: dict[str, Any]) -> None:
    with Path(job.out, f"{asked}.jsonl").open("w") as file:
        for task in loaded["tasks"].values():
            for document in task.eval_docs:
                file.write(json.dumps(_example(asked, task, document)._asdict()) + "\n")


def _example(asked: str, task: Any, document: Any) -> Example:
    text, answer = task.doc_to_text(document), task.doc_to_target(document)
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        return Example(asked, str(answer))
    if isinstance(answer, list):
        answer = answer[0] if answer else ""
    with suppress(TypeError, IndexError, AttributeError):  # either may be the number of a choice
        choices = task.doc_to_choice(document) if task.config.doc_to_choice else ()
        text, answer = (choices[each] if isinstance(each, int) else each for each in (text, answer))
    return Example(asked, str(text), str(answer))


def _why_unknown(job: Job, task: str, names: Sequence[str]) -> str:
    from lm_eval.tasks._yaml_loader import load_yaml

    close = difflib.get_close_matches(task, names, 3)
    why = f"lm-eval has no task {task}" + (f"; the nearest are {', '.join(close)}" if close else "")
    for file in sorted(Path(job.task_folder).glob("**/*.[yY]*[mM][lL]")) if job.task_folder else ():
        try:
            if load_yaml(file, resolve_func=False).get("task") == task:
                return f"{why}. It reads only files that end in .yaml, so rename {file}"
        except Exception as error:  # lm-eval passes over such a file in silence
            return f"{why}. It cannot read {file}: {_one_line(error)}"
    return why


def _data_files(entry: Any, index: dict[str, Any]) -> Iterator[str]:
    """Those that a task names, or the members of a group or a tag."""

    def texts(value: Any) -> Iterator[str]:
        for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from texts(each)
        if isinstance(value, str):
            yield value

    config = entry.cfg or {"task": sorted(entry.tags)}
    yield from (path for pattern in texts(config.get("dataset_kwargs")) for path in glob.glob(pattern))
    for member in texts(config["task"]) if isinstance(config.get("task"), list) else ():
        if index.get(member, entry) is not entry:
            yield from _data_files(index[member], index)


def _why_failed(error: Exception, files: Iterable[str]) -> str:
    """`datasets` names neither the file that it cannot read nor the cause."""
    for path in files if "datasets" in "".join(traceback.format_tb(error.__traceback__)) else ():
        try:
            if path.endswith((".json", ".jsonl", ".csv", ".tsv", ".txt")):
                formats.unit_of(File.at(os.path.abspath(path)))
                Path(path).read_bytes().decode()
        except DataError as flaw:
            return str(flaw)
        except UnicodeDecodeError as flaw:
            return f"{os.path.abspath(path)} is not UTF-8 at byte {flaw.start}; save it as UTF-8"
    return _one_line(error)


def _one_line(error: BaseException) -> str:
    cause = f" ({type(error.__cause__).__name__}: {error.__cause__})" if error.__cause__ else ""
    return " ".join(f"{type(error).__name__}: {error}{cause}".split())[:400]


def _tell(progress: Progress) -> None:
    print(f"\n{PROGRESS}{json.dumps(asdict(progress))}", flush=True)


def main(job: Job) -> None:
    os.chdir(job.task_folder or job.out)  # from which the paths in a task file start
    from lm_eval.tasks import TaskManager

    arguments = _model_arguments(job) if job.model else {}
    manager = TaskManager(include_path=job.task_folder or None, include_defaults=False, metadata=arguments)
    own = set(manager.all_tasks)
    if not set(job.tasks) <= set(manager.all_subtasks):  # reading lm-eval's 14,000 files takes seconds
        manager = TaskManager(include_path=job.task_folder or None, metadata=arguments)
    known = [task for task in job.tasks if manager.match_tasks([task])]
    for task in job.tasks:
        if task not in known:
            _tell(Progress(task=task, failure=_why_unknown(job, task, manager.all_tasks), unknown=True))
    if job.model and known:
        from lm_eval.models.huggingface import HFLM

        model = HFLM(**arguments)
    for task in known:
        _tell(Progress(task=task, done=False))
        try:
            names = manager.match_tasks([task])
            is_own = bool(own.intersection(names))
            loaded = _load(manager, names) if is_own or not job.model else {}
            version = _version_of(loaded) if is_own else ""
            if not job.model:
                _write_examples(job, task, loaded)
            found = _score(job, task, version, manager, model, arguments) if job.model else ()
            _tell(Progress(task=task, version=version, scores=found))
        except Exception as error:
            traceback.print_exc()
            files = _data_files(manager.task_index[task], manager.task_index) if task in own else ()
            _tell(Progress(task=task, failure=_why_failed(error, files), own=task in own))


if __name__ == "__main__":
    main(jsonform.load(Job, json.loads(Path(sys.argv[1]).read_bytes())))
