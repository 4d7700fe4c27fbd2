"""How pod 0 tells of the nodes that earlier attempts failed on. `pilothouse status` and `heal` read it back."""

import re

_ENTRY = re.compile(r"restart (\d{1,9}) failed first on node ([\w.-]+) \((\w+)\)")
OPENING = "earlier in this run, "


def entry(restart: int, node: str, cause: str) -> str:
    return f"restart {restart} failed first on node {node} ({cause})"


def entries(text: str) -> list[tuple[int, str, str]]:
    return [(int(restart), node, cause) for restart, node, cause in _ENTRY.findall(text)]
