"""With this folder on PYTHONPATH, a process that imports Megatron gets the stand-ins that this machine needs."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

_HERE = os.path.dirname(os.path.abspath(__file__))


def _activate() -> None:
    """From the package that this file is in, which the run's own PYTHONPATH may have hidden."""
    sys.path.insert(0, os.path.normpath(os.path.join(_HERE, "../../../..")))
    try:
        import pilothouse  # noqa: F401
    finally:
        del sys.path[0]
    from pilothouse.local.standins.activation import activate

    activate()


def _run_the_next_sitecustomize() -> None:
    folders = [os.path.abspath(folder) for folder in sys.path]
    spec = PathFinder.find_spec("sitecustomize", folders[folders.index(_HERE) + 1 :])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


_activate()
_run_the_next_sitecustomize()
