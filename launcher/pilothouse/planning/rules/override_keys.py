"""Overrides that Megatron-Bridge would reject, but only once the run holds its GPUs."""

import re
from collections.abc import Iterator
from pathlib import Path

from pilothouse.yaml_files import parse_yaml
from pilothouse_pod.records.formatting import did_you_mean
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.run import Run


def bridge_keys() -> dict[str, list[str]]:
    path = Path(__file__).with_name("bridge_keys.yaml")
    return {section: names.split() for section, names in parse_yaml(path.read_text(), path.name).items()}


def rejected_overrides(run: Run) -> Iterator[str]:
    if not engine_of(run).has_script or run.entrypoint:
        return
    given = assignments(run.arguments)
    for key, value in given.items():
        if value.startswith(("'", '"', "${")):
            continue
        if re.search(r"\s[\w.+]+=", value):
            yield f"the argument for {key} holds a second override; make each its own entry of workload.arguments"
        elif re.search(r"[()]", value) and not re.fullmatch(r"\w+\(.*\)", value):
            yield f"Hydra cannot read the parentheses in the value of {key}; quote it: {key}='VALUE'"
        elif key in ("optimizer.lr", "optimizer.min_lr") and not re.fullmatch(r"[\d.]+([eE][-+]?\d+)?|null", value):
            yield f"{key}={value} is not a number; write one such as 3e-4"
    yield from _unknown_keys(run)


def _unknown_keys(run: Run) -> Iterator[str]:
    """Only for the stock 26.06 image, and the model families that the table was read from."""
    stock = re.search(r"/nvidia/nemo:26\.06(\.\d+)?$", run.image)
    model = run.model
    if not (stock and run.arguments and model) or model.config or model.gpu_only or model.family == "kimi":
        return
    known = bridge_keys()
    for word in run.arguments:
        # A key with + in front is meant to be new.
        match = re.match(r"(\w+)\.(\w+)[=.]", word)
        if not match:
            continue
        section, name = match.groups()
        if section in known and name not in known[section]:
            candidates: list[str] = []  # the section's own keys, and this name in other sections
            for other, names in known.items():
                candidates += [f"{other}.{key}" for key in names if other == section or key == name]
            advice = did_you_mean(f"{section}.{name}", candidates) or "remove it"
            yield f"Megatron-Bridge v0.5 has no setting {section}.{name}; {advice}"
