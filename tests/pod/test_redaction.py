"""Secrets in logs."""

import json
import os
import shlex
import subprocess
import urllib.parse

import pytest
import yaml

from pilothouse_pod.records.redaction import Redactor, is_secret_name
from pilothouse_pod.telemetry import pod_log
from pilothouse_pod.telemetry.pod_log import PodLog


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "GITHUB_TOKEN_RO", "--wandb_key"]
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    ["TOKENIZERS_PARALLELISM", "NUM_OF_TOKENS_PER_CHUNK_COMBINE_API", "model.moe_token_dispatcher_type", "TOKEN_PATH"],
)
def test_names_that_only_look_secret(name):
    assert not is_secret_name(name)


def test_a_variable_from_a_secret_is_masked_whatever_its_name():
    assert Redactor({"ODD": "line one\nline two"}, (), ["ODD"]).text("x line two y") == "x [redacted] y"


def test_a_secret_is_masked_as_json_and_when_it_looks_like_a_path():
    env = {"A_PASSWORD": 'pass"word', "A_SECRET": "/fake9.abc", "GOOGLE_APPLICATION_CREDENTIALS": "/key.json"}
    assert Redactor(env).text(r"pass\"word /fake9.abc /key.json") == "[redacted] [redacted] /key.json"


def test_a_secret_across_the_cut_of_an_overlong_line_is_masked(tmp_path, monkeypatch, capfd):
    reads = iter([b"x" * pod_log.MAX_LINE_BYTES + b"open-", b"sesame\n", b""])
    with monkeypatch.context() as patch:
        patch.setattr(os, "read", lambda *_: next(reads))
        text = b"".join(PodLog(Redactor({"A_TOKEN": "open-sesame"}), None).follow(0))
    assert text.endswith(b"x[redacted]\n")
    assert text.count(b"x") == pod_log.MAX_LINE_BYTES


def bash(script):
    def printed(secret):
        env = {"P": secret, "LC_ALL": "C.UTF-8"}
        return subprocess.run(["/bin/bash", "-c", f"exec 2>&1; {script}"], env=env, capture_output=True).stdout.decode()

    return printed


PRINTERS = {
    "set -x": bash('set -x; : "--password=$P"'),
    "export -p": bash("export -p"),
    "printf %q": bash('printf %q "$P"'),
    "shlex": shlex.quote,
    "repr": repr,
    "repr among quotes": lambda secret: repr(f"'{secret}\""),
    "repr of bytes": lambda secret: repr(secret.encode()),
    "json": lambda secret: json.dumps(secret, ensure_ascii=False),
    "yaml": lambda secret: yaml.dump(secret, default_style="'", allow_unicode=True),
    "path": urllib.parse.quote,
    "query": lambda secret: urllib.parse.urlencode({"p": secret}),
}


@pytest.mark.parametrize("printer", PRINTERS)
@pytest.mark.parametrize("middle", ["\\'", "\\", "'", "\"'", " $`/é&+", "!*(),"])
def test_a_secret_is_masked_however_a_program_quotes_it(printer, middle):
    secret = f"open{middle}sesame"
    masked = Redactor({"A_PASSWORD": secret}).text(PRINTERS[printer](secret))
    assert "[redacted]" in masked and "sesame" not in masked
