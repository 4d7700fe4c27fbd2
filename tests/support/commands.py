"""Calling the chart and the command line from tests."""

import contextlib
import io
import json
import socket
from dataclasses import dataclass

import pytest

from pilothouse.cli.main import main
from pilothouse.errors import InputError
from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import render


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*argv):
    """Run `pilothouse ARGV` in this process. An uncaught exception, which a user would see as a traceback, escapes."""
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(word) for word in argv])
    return Result(stop.value.code or 0, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def chart(*sets, recipe=None, platform=None, values=None):
    """Render with --set words and a dict of dotted keys."""
    return render(request_for(recipe, platform).with_values(values or {}).with_set(*sets))


def manifests(rendered):
    """Without the copy of the values, which are kept as they were typed."""
    return rendered.text.replace(rendered.source("configmap-values.yaml"), "")


def refusal(*sets, **options):
    """The chart's message for values that it must refuse."""
    with pytest.raises(InputError) as error:
        chart(*sets, **options)
    return str(error.value)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
