"""Writing small matrices, and reading what the commands make of them."""

import json

import yaml

from support.commands import cli


def write_matrix(folder, spec, products=None, name="m.yaml"):
    path = folder / name
    path.write_text(yaml.safe_dump({"spec": spec, **({"products": products} if products else {})}, sort_keys=False))
    return path


def expand(path, *options):
    result = cli("matrix", "expand", path, "--json", *options)
    assert result.code == 0, result.err
    return result.json


def names(path, *options):
    return [case["name"] for case in expand(path, *options)]


def refused(*argv):
    result = cli("matrix", *argv)
    assert (result.code, result.out) == (2, ""), result.err
    return result.err


def by_name(result):
    return {case["name"]: case for case in result.json}


def golden_text(losses):
    return json.dumps({"lm loss": {"values": losses}})


def step_line(step, loss, ms=100.0, total=4):
    """As Megatron prints it."""
    return f" iteration {step:8d}/{total:8d} | elapsed time per iteration (ms): {ms:.1f} | lm loss: {loss:.6E} |"
