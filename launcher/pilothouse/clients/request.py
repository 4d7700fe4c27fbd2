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


class ValuesFile(str):
    """The text of a values file that knows where it came from."""

    origin = ""

    @classmethod
    def of(cls, text: str, origin: str) -> "ValuesFile":
        document = cls(text)
        document.origin = origin
        return document


def origin_of(document: str) -> str:
    return document.origin if isinstance(document, ValuesFile) else ""


@dataclass(frozen=True, kw_only=True)
class Request:
    """Helm merges the fields in this order, later over earlier."""

    name: str
    namespace: str | None = None  # None: the kubeconfig context's
    site: str = ""  # the site file's values, with its lists under `site`
    documents: tuple[str, ...] = ()  # the text of each values file
    sets: tuple[str, ...] = ()
    set_strings: tuple[str, ...] = ()
    set_files: tuple[tuple[str, str], ...] = ()  # key and text

    @property
    def files(self) -> tuple[str, ...]:
        return (self.site, *self.documents) if self.site else self.documents

    def over(self, base: "Request") -> "Request":
        """Add the values files of `base` before this request's own, which therefore win."""
        return dataclasses.replace(self, documents=(*base.documents, *self.documents))

    def with_values(self, values: Mapping[str, Any], origin: str = "") -> "Request":
        """Add one more values file, given by dotted keys. It beats earlier files, and --set beats it."""
        tree: dict[str, Any] = {}
        for key, value in values.items():
            *parents, leaf = key.split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = value
        # Helm reads this as YAML, which needs these characters escaped, but rejects JSON's escapes for an emoji.
        text = re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", _escaped, json.dumps(tree, ensure_ascii=False))
        return dataclasses.replace(self, documents=(*self.documents, ValuesFile.of(text, origin)))

    def with_set(self, *assignments: str) -> "Request":
        return dataclasses.replace(self, sets=(*self.sets, *assignments))


@dataclass(frozen=True, kw_only=True)
class Target:
    """Which cluster and namespace. None leaves the choice to $KUBECONFIG and its current context."""

    kubeconfig: Path | None = None
    context: str | None = None
    namespace: str | None = None

    @property
    def flags(self) -> list[str]:
        """The flags that select this target, for our commands and for kubectl."""
        given = {"-n": self.namespace, "--kubeconfig": self.kubeconfig, "--context": self.context}
        return [word for flag, value in given.items() if value for word in (flag, str(value))]
