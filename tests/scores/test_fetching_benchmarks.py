"""Bringing the real lm-eval and its tasks' data before training. The Hub is a server on loopback."""

import io
import json
import os
import random
import shutil
import sys
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import pytest
import yaml

from pilothouse.local import library
from pilothouse_pod.records import exit_codes, task_inputs
from pilothouse_pod.spec.run import Artifacts, Checkpoint, Evaluation
from pilothouse_pod.stages import evaluation_programs
from pilothouse_pod.stages.evaluation_harness import Job, main_scores, placement
from pilothouse_pod.stages.evaluation_programs import ProgramError, Programs, fetch_before_training
from support.benchmarks import LM_EVAL_WHEELS, task, write_tasks
from support.checkpoint_folders import files_of, write
from support.pods import pod_of
from support.serving import LoopbackServer

GB, COMMIT = 10**9, "1" * 40


class _Piqa(BaseHTTPRequestHandler):
    """The built-in task's repository, with made-up rows."""

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        name = path.rpartition("/")[2]
        listing = [{"type": "file", "path": each, "size": len(files[each]), "oid": COMMIT} for each in files]
        body = None
        if "/resolve/" in path:
            body = files.get(name)
        elif self.command == "POST":
            asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
            body = json.dumps([each for each in listing if each["path"] in asked]).encode()
        elif "/tree/" in path:
            body = json.dumps(listing).encode() if name in (COMMIT, "main") else None
        elif path.startswith("/api/datasets/baber/piqa"):
            siblings = [{"rfilename": each} for each in files]
            body = json.dumps({"id": "baber/piqa", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(404 if body is None else 200)
        headers = {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": f'"{name}"'}
        for key, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": str(len(body or b""))}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def pod(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(LM_EVAL_WHEELS))
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path / "image"), *sys.path, str(library.folder())]))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    (tmp_path / "image/lm_eval").mkdir(parents=True)
    (tmp_path / "image/lm_eval/__init__.py").write_text("raise ImportError('the fork')")

    def make(*tasks, folder=""):
        places = {"artifacts": Artifacts(folder=str(tmp_path / "run"))}
        places["checkpoint"] = Checkpoint(folder=str(tmp_path / "run/checkpoints"))
        return replace(pod_of(evaluation=Evaluation(tasks=tasks, task_folder=str(folder)), **places), scratch=tmp_path)

    return make


@pytest.mark.thorough
def test_a_built_in_task_is_fetched_once_and_another_pod_loads_it_with_no_network(pod, tmp_path, monkeypatch):
    import pyarrow.parquet

    rows = io.BytesIO()
    row = {"goal": "Moor a boat.", "sol1": "Use string.", "sol2": "Use rope.", "label": 1}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), rows)
    first = pod("piqa")
    with LoopbackServer(_Piqa) as hub:
        hub.files = dict.fromkeys(("train.parquet", "validation.parquet"), rows.getvalue())
        monkeypatch.setenv("HF_ENDPOINT", "http://hub.test")
        for name in ("http_proxy", "https_proxy"):  # since `datasets` also asks a subdomain
            monkeypatch.setenv(name, f"http://127.0.0.1:{hub.server_port}")
        assert fetch_before_training(first) == 0
    assert list(task_inputs.examples(first.run)) == [("piqa", "Question: Moor a boat.\nAnswer:", "Use rope.")]

    monkeypatch.delenv("PIP_FIND_LINKS")
    monkeypatch.setattr(Programs, "fetch", pytest.fail)
    assert fetch_before_training(replace(first, index=1, jobset_uid="later")) == 0
    (tmp_path / "other").mkdir()
    programs = Programs(first.run, os.environ, tmp_path / "other")
    assert not programs.restore().failures
    *_, last = programs.harness(Job(tasks=("piqa",), out=str(tmp_path)), online=False)
    assert (last.done, last.failure) == (True, "")


@pytest.mark.thorough
def test_a_wrong_name_stops_only_a_run_that_has_yet_to_train(pod, tmp_path, capfd):
    folder = write_tasks(tmp_path / "tasks")
    (folder / "prose.yaml").write_text("task: [prose")
    made = pod("helaswag", "prose", "choice", folder=folder)
    assert fetch_before_training(made) == exit_codes.FATAL
    said = capfd.readouterr().err
    assert "hellaswag" in said and "prose.yaml" in said
    write(files_of(tmp_path / "run/checkpoints", 10))
    assert fetch_before_training(made) == 0
    assert set(task_inputs.fetched(made.run).failures) == {"helaswag", "prose"}


def test_without_the_pinned_wheels_the_training_still_starts_and_no_other_wheel_is_run(pod, tmp_path, monkeypatch):
    def download(folder, pins, *_, **__):
        shutil.copytree(LM_EVAL_WHEELS, folder, dirs_exist_ok=True)
        with open(f"{folder}/lm_eval-0.4.13-py3-none-any.whl", "ab") as wheel:
            wheel.write(b"changed")

    monkeypatch.setattr(evaluation_programs.wheels, "download", download)
    made = pod("piqa")
    assert fetch_before_training(made) == 0
    assert list(task_inputs.fetched(made.run).failures) == ["piqa"]
    assert not list(tmp_path.glob("run/**/lm_eval*"))


@pytest.mark.thorough
def test_a_data_file_reads_the_same_however_it_is_saved_or_the_failure_names_it(pod, tmp_path):
    folder, text = tmp_path / "tasks", '{"question": "Caf\u00e9?", "answer": "s\u00ed"}\n' * 2
    table = "question,answer\n" + "Caf\u00e9?,s\u00ed\n" * 2
    folder.mkdir()
    for kind, content in (("json", text), ("csv", table)):
        for code in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"):
            name = f"{kind}_{code}"
            (folder / f"{name}.{kind}").write_text(content, code, newline="\n" if code == "utf-8" else "\r\n")
            made = task(name, "generate_until", ["exact_match"], f"{name}.{kind}", doc_to_target="answer")
            (folder / f"{name}.yaml").write_text(json.dumps(made | {"dataset_path": kind}))
    names = sorted(file.stem for file in folder.glob("*.yaml"))
    (folder / "all.yaml").write_text(json.dumps({"group": "all", "task": ["json_utf-8", "json_utf-16"]}))
    run = pod(*names, "all", folder=folder)
    assert fetch_before_training(run) == 0
    failures = task_inputs.fetched(run.run).failures
    assert "json_utf-16.json" in failures.pop("all")
    assert set(failures) == {name for name in names if "utf-8" not in name}
    assert all(f"{name}." in why and "UTF-8" in why for name, why in failures.items())
    assert {each[1:] for each in task_inputs.examples(run.run)} == {("Caf\u00e9?", "s\u00ed")}


@pytest.mark.thorough
def test_a_task_that_is_drawn_at_random_loads_as_in_lm_eval_and_is_the_same_in_every_pod(pod, tmp_path):
    folder = write_tasks(tmp_path / "tasks")
    code = "import random\n\ndef draw(rows):\n    return rows.map(lambda _: {'question': str(random.random())})\n"
    (folder / "drawing.py").write_text(code)
    for name in "abcd":
        made = task(name, "generate_until", ["exact_match"], doc_to_target="question", tag="drawn")
        (folder / f"{name}.yaml").write_text(f"{yaml.safe_dump(made)}process_docs: !function drawing.draw\n")
    versions = set()
    for seed in "12":
        (out := tmp_path / seed).mkdir()
        programs = Programs(pod("a").run, os.environ | {"PYTHONHASHSEED": seed}, out)
        *_, last = programs.harness(Job(tasks=("a", "drawn"), task_folder=str(folder), out=str(out)), online=False)
        versions.add(last.version)
        assert json.loads((out / "a.jsonl").read_text().splitlines()[0])["text"] == str(random.Random(0).random())
    assert len(versions) == 1 and all(versions)


def test_an_lm_eval_that_was_installed_over_the_fork_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, is_used in (("lm_eval", True), ("nvidia_lm_eval", False)):
        (tmp_path / f"{name}/{name}-0.4.13.dist-info").mkdir(parents=True)
        (tmp_path / f"{name}/{name}-0.4.13.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 0.4.13\n")
        sys.path.append(str(tmp_path / name))
        assert evaluation_programs._is_installed("lm_eval==0.4.13") is is_used


def test_the_scoring_is_offline_only_with_caches_that_travel(pod, tmp_path):
    run = pod("ifeval").run
    env = Programs(run, {}, tmp_path)._harness_env(online=False)
    assert env["HF_DATASETS_OFFLINE"] == "1" and os.listdir(env["NLTK_DATA"]) == []
    env = Programs(replace(run, user_env=("HF_HOME",)), {"HF_HOME": "/cache"}, tmp_path)._harness_env(online=False)
    assert not {"HF_DATASETS_OFFLINE", "HF_HUB_OFFLINE", "HF_DATASETS_CACHE"} & set(env)


def test_a_missing_task_folder_is_refused(pod, tmp_path):
    assert fetch_before_training(pod("mine", folder=tmp_path / "absent")) == exit_codes.FATAL


def test_a_silent_program_is_ended_and_what_it_said_is_kept_without_secrets(pod, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_" + "k" * 34)
    (tmp_path / "stuck.py").write_text("import os, time\nprint(os.environ['HF_TOKEN'], flush=True)\ntime.sleep(600)")
    programs = Programs(pod("a").run, {}, tmp_path)
    monkeypatch.setattr(evaluation_programs, "SILENT_S", 600)
    monkeypatch.setattr("builtins.print", lambda *_, **__: setattr(evaluation_programs, "SILENT_S", 0))
    with pytest.raises(ProgramError):
        list(programs.lines(["stuck"], {"PYTHONPATH": str(tmp_path), "HF_TOKEN": "hf_" + "k" * 34}))
    assert list(programs.log) == ["[redacted]"]


def test_only_a_model_that_one_gpu_cannot_hold_is_spread():
    assert placement(16 * GB, [], 0) == {"device": "cpu"}
    assert placement(16 * GB, [186 * GB] * 4, 900 * GB) == {"device": "cuda:0"}
    spread = placement(810 * GB, [186 * GB] * 4, 900 * GB)
    assert spread["parallelize"] and 4 * spread["max_memory_per_gpu"] + spread["max_cpu_memory"] > 810 * GB


def test_a_group_of_groups_has_the_direction_and_shots_of_its_tasks():
    results = {"results": {name: {"acc,none": 0.5} for name in ("mmlu", "stem", "algebra")}, "configs": {}}
    results |= {"group_subtasks": {"mmlu": ["stem"], "stem": ["algebra"]}, "n-shot": {"algebra": 5}}
    (score,) = main_scores("mmlu", results | {"higher_is_better": {"algebra": {"acc": True}}})
    assert (score.task, score.higher_is_better, score.shots) == ("mmlu", True, 5)


def test_a_group_without_a_score_stands_for_its_members_and_a_score_that_is_no_number_fails():
    rows = {"a": {"alias": "a", "match,strict": 0.5, "match_stderr,strict": "N/A"}, "all": {"alias": "all"}}
    results = {"results": rows, "group_subtasks": {"all": ["a"]}, "higher_is_better": {}, "n-shot": {"a": 5}}
    results["configs"] = {}
    (score,) = main_scores("all", results)
    assert (score.task, score.asked, score.metric, score.error, score.shots) == ("a", "all", "match,strict", None, 5)
    rows["a"]["match,strict"] = float("nan")
    with pytest.raises(ValueError, match="nan"):
        list(main_scores("all", results))
