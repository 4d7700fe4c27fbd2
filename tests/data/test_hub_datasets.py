"""A dataset by its name, with the real huggingface_hub client and a small loopback hub."""

import json
from http.server import BaseHTTPRequestHandler

import pytest
from data_samples import jsonl, sentences

from support.commands import chart, refusal
from support.serving import LoopbackServer

COMMIT = "a" * 40
FILES = {
    "README.md": b"About",
    "en/train-00000-of-00001.jsonl": jsonl(sentences(30)),
    "en/test-00000-of-00001.jsonl": jsonl(sentences(5, seed=1)),
    "fr/train-00000-of-00001.jsonl": jsonl(sentences(20, seed=2)),
}
VALUES = {"training.mode": "train", "artifacts.bucket": "logs", "training.finetune.folder": "/artifacts/shared"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.split("?")[0]
        body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}).encode()
        if f"/resolve/{COMMIT}/" in path:
            body = FILES[path.partition(f"{COMMIT}/")[2]]
            self.server.fetched += [path] if self.command == "GET" else []
        self.send_response(200 if "datasets/a/b" in path else 404)
        for name, value in (("Content-Length", len(body)), ("X-Repo-Commit", COMMIT), ("ETag", f'"{len(body)}"')):
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import constants

    with LoopbackServer(Hub) as server:
        server.fetched, address = [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        yield server


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ("hf://datasets/a/b", "a/b"),
        ("a/b", "a/b"),
        ("https://huggingface.co/datasets/a/b/tree/main/en/", "a/b/en"),
        ("hf://datasets/a/b/**/*.jsonl", "a/b/**/*.jsonl"),
    ],
)
def test_a_name_stands_for_a_folder_of_the_run(entry, name):
    data = chart(values=VALUES | {"training.data.raw": [1, entry]}).run.data
    assert (data.hub, data.raw) == ((name,), ("1", f"/artifacts/shared/hub/{name}"))


@pytest.mark.parametrize("entry", ["hf://datasets/a/b/../../c", "hf://datasets/b", "text/a.jsonl"])
def test_what_names_no_dataset_is_refused(entry):
    assert "each entry is an absolute path" in refusal(values=VALUES | {"training.data.raw": [entry]})


@pytest.mark.slow
def test_its_files_are_fetched_once_and_its_test_split_is_left_out(stage, hub, tmp_path):
    def prepare(name):
        return stage(raw=[tmp_path / "hub" / name], hub=(name,), into=tmp_path)

    english = prepare("a/b/en")
    assert ([part.records for part in english.made.parts], len(hub.fetched)) == ([30], 2)
    assert "left out as a test or validation split" in english.out
    assert (sum(part.records for part in prepare("a/b").made.parts), len(hub.fetched)) == (50, 3)
    for name, message in (("a/c", "answered 404 for the dataset a/c"), ("a/b/de", "has no data that we read in de")):
        assert (prepare(name).code, message in prepare(name).err) == (42, True)
