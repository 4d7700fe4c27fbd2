"""What the supervisor needs of a rank. Python imports this at start-up, through PYTHONPATH."""

import os
import sys


def _dump_stacks_on_request() -> None:
    folder, rank = os.environ.get("PILOTHOUSE_STACK_DIR"), os.environ.get("RANK")
    if folder and rank and "LOCAL_RANK" in os.environ:
        import faulthandler
        import signal

        descriptor = os.open(f"{folder}/{rank}-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        # SIGURG does nothing by default, so it cannot hurt a process that has since become another program.
        faulthandler.register(signal.SIGURG, descriptor, all_threads=True)


def _announce_uncaught_errors() -> None:
    """torch marks them only once the process group is up. A rank leads its session, and its helpers do not."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.getsid(0) == os.getpid():
        report = sys.excepthook

        def announce(*error: object) -> None:
            report(*error)  # type: ignore[arg-type]
            print("[pilothouse] nothing caught that error", file=sys.stderr, flush=True)

        sys.excepthook = announce


def _run_the_one_this_hides() -> None:
    from importlib.machinery import PathFinder

    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


try:
    _dump_stacks_on_request()
    _announce_uncaught_errors()
finally:
    _run_the_one_this_hides()
