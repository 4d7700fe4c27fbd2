"""What the user asks for: values in Helm's own forms, the release they are for, and the cluster."""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def _escaped(character: re.Match[str]) -> str:
    return f"\\u{ord(character[0]):04x}"


@dataclass(frozen=True, kw_only=True)
class Request:
    """Helm merges the fields in this order, later over earlier."""

    name: str
    namespace: str | None = None  # None: the kubeconfig context's
    documents: tuple[str, ...] = ()  # the text of each values file
    sets: tuple[str, ...] = ()
    set_strings: tuple[str, ...] = ()
    set_files: tuple[tuple[str, str], ...] = ()  # key and text

    def with_values(self, values: Mapping[str, Any]) -> "Request":
        """Add one more values file, given by dotted keys. It beats earlier files, and --set beats it."""
        tree: dict[str, Any] = {}
        for key, value in values.items():
            *parents, leaf = key.split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = value
        # Helm reads this as YAML, which takes neither these characters as they are, nor the escapes of an emoji.
        text = re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", _escaped, json.dumps(tree, ensure_ascii=False))
        return dataclasses.replace(self, documents=(*self.documents, text))

    def with_set(self, *assignments: str) -> "Request":
        return dataclasses.replace(self, sets=(*self.sets, *assignments))


@dataclass(frozen=True, kw_only=True)
class Target:
    """Which cluster and namespace. None leaves the choice to $KUBECONFIG and its current context."""

    kubeconfig: Path | None = None
    context: str | None = None
    namespace: str | None = None
