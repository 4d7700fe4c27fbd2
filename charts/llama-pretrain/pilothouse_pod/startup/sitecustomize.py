"""Python imports this at start-up through PYTHONPATH. It lets the supervisor ask a hung rank for its stack."""

import os
import sys


def _listen() -> None:
    folder, rank = os.environ.get("PILOTHOUSE_STACK_DIR"), os.environ.get("RANK")
    if folder and rank and "LOCAL_RANK" in os.environ:
        import faulthandler
        import signal

        descriptor = os.open(f"{folder}/{rank}-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        # SIGURG does nothing by default, so it cannot hurt a process that has since become another program.
        faulthandler.register(signal.SIGURG, descriptor, all_threads=True)


def _run_the_one_this_hides() -> None:
    from importlib.machinery import PathFinder

    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


try:
    _listen()
finally:
    _run_the_one_this_hides()
