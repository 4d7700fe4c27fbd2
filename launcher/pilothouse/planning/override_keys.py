"""Override keys that Megatron-Bridge does not have. It would reject them too, but only once the run holds its GPUs."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from pilothouse.textfiles import parse_yaml
from pilothouse_pod.run import Run


def bridge_keys() -> dict[str, list[str]]:
    path = Path(__file__).with_name("bridge_keys.yaml")
    return {section: names.split() for section, names in parse_yaml(path.read_text(), path.name).items()}


def unknown_keys(run: Run) -> Iterator[str]:
    """Only for the stock 26.06 image, and the model families that the table was read from."""
    stock = run.engine == "bridge" and not run.entrypoint and re.search(r"/nvidia/nemo:26\.06(\.\d+)?$", run.image)
    if not (stock and run.arguments and run.model) or run.model.family == "kimi" or run.model.linear_attention:
        return
    known = bridge_keys()
    for word in run.arguments:
        # A key with + in front is meant to be new.
        if (match := re.match(r"(\w+)\.(\w+)[=.]", word)) and match[2] not in known.get(match[1], [match[2]]):
            section, name = match.groups()
            close = [f"{other}.{name}" for other, names in known.items() if name in names]
            close = close or [f"{section}.{near}" for near in difflib.get_close_matches(name, known[section], 1)]
            advice = f"did you mean {' or '.join(close)}?" if close else "remove it"
            yield f"Megatron-Bridge v0.5.0 has no setting {section}.{name}; {advice}"
