"""The real huggingface_hub client against a small loopback hub."""

import json
import os
from http.server import BaseHTTPRequestHandler

import pytest
from huggingface_hub import try_to_load_from_cache

from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.node import hub
from support.commands import chart
from support.serving import LoopbackServer

FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights"}
COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.split("?")[0]
        server.paths.append(path)
        status = server.errors.pop(0) if server.errors else 200
        if "/resolve/" in path:
            body = FILES[path.rsplit("/", 1)[1]]
        elif "/tree/" in path:
            body = json.dumps(
                [{"type": "file", "path": n, "size": len(c), "oid": n} for n, c in FILES.items()]
            ).encode()
        else:
            body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}).encode()
        self.send_response(status)
        for name, value in (("Content-Length", len(body)), ("X-Repo-Commit", COMMIT), ("ETag", f'"{body.hex()[:16]}"')):
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with LoopbackServer(Hub) as server:
        server.paths, server.errors = [], []
        yield server


@pytest.fixture
def prepare(server, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "RETRY_WAITS_S", (0,))
    env = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
    env["HF_HUB_DISABLE_TELEMETRY"] = "1"

    def prepare(model, user=()):
        command = trainer_command(chart(f"training.model={model}").run, [], PodFacts())
        return hub.prepare(command, env, user, tmp_path / "cache", print), env

    return prepare


def test_a_llama_benchmark_needs_neither_token_nor_hub(prepare, server, capsys):
    failure, env = prepare("llama31_405b")
    path = try_to_load_from_cache("meta-llama/Meta-Llama-3.1-405B", "config.json", env["HF_HUB_CACHE"])
    with open(path) as file:
        assert json.load(file)["num_hidden_layers"] == 126
    assert (failure, server.paths, env["HF_HUB_OFFLINE"]) == (None, [], "1")
    assert "from the model table" in capsys.readouterr().out


@pytest.mark.parametrize("model", ["llama3_8b", "llama3_70b", "llama31_405b"])
def test_the_written_config_is_the_published_one(upstream, model):
    published = json.loads(upstream("bridge/model_configs.json").read_text())
    ((repo, config),) = trainer_command(chart(f"training.model={model}").run, [], PodFacts()).hub_configs.items()
    assert config == published[repo]


def test_small_files_are_fetched_with_a_retry_and_ranks_then_run_offline(prepare, server, tmp_path):
    server.errors = [500]
    failure, env = prepare("qwen3_30b_a3b")
    assert (failure, env["HF_HUB_OFFLINE"]) == (None, "1")
    assert try_to_load_from_cache("Qwen/Qwen3-30B-A3B", "tokenizer.json", tmp_path / "home/hub")
    assert not any(path.endswith(".safetensors") for path in server.paths)


@pytest.mark.parametrize(("status", "kind"), [(401, "fatal"), (500, "fault")])
def test_a_refusal_is_fatal_and_an_outage_is_not(prepare, server, status, kind):
    server.errors = [status] * 50
    assert prepare("qwen3_30b_a3b")[0].kind == kind
