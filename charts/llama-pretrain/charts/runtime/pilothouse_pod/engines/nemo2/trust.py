"""Blocks a repository's code. NeMo 2.5's importers, exporters and loader all pass trust_remote_code=True."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

from pilothouse_pod.records.exit_codes import ConfigError


@contextmanager
def remote_code(*, allowed: bool) -> Iterator[None]:
    """Unless it is allowed, transformers uses its own classes, and a repository that it has none for is refused."""
    with ExitStack() as patches:
        if not allowed:
            for name in ("auto_factory", "configuration_auto", "tokenization_auto"):
                module = import_module(f"transformers.models.auto.{name}")
                patches.enter_context(mock.patch.object(module, "resolve_trust_remote_code", _decide))
            # Whichever way transformers comes by a repository's code, it runs it here.
            patches.enter_context(mock.patch("transformers.dynamic_module_utils.get_class_in_module", _refuse))
        yield


def _decide(_asked: object, name: str, has_local_code: bool, has_remote_code: bool, *_: Any, **__: Any) -> bool:
    if has_remote_code and not has_local_code:
        _refuse(name)
    return False


def _refuse(name: str, *_: Any, **__: Any) -> None:
    raise ConfigError(f"{name} needs code from its repository; read it, and then set training.trustRemoteCode=true")
