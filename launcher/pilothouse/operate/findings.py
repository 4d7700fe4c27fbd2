"""What a check of the cluster found."""

from dataclasses import dataclass
from typing import Literal

from pilothouse_pod.formats.wording import counted as counted

ADMIN_PAGE = "docs/administer/cluster.md"


@dataclass(frozen=True)
class Finding:
    """An error can never work as asked. A warning may come to nothing. Unknown is what the user may not read."""

    check: str
    level: Literal["ok", "warning", "unknown", "error"]
    message: str
    fix: str = ""


def unknown(check: str, what: str) -> Finding:
    fix = f"nothing, if you trust the cluster; the reader role in {ADMIN_PAGE} lets you see it"
    return Finding(check, "unknown", f"you may not read {what}", fix)
