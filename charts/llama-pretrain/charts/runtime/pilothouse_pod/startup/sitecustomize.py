"""What the supervisor needs of a rank. Python imports this at start-up, through PYTHONPATH."""

import os
import sys


def _dump_stacks_on_request() -> None:
    folder, rank = os.environ.get("PILOTHOUSE_STACK_DIR"), os.environ.get("RANK")
    if folder and rank and "LOCAL_RANK" in os.environ:
        import _thread
        import contextlib
        import faulthandler
        import signal

        descriptor = os.open(f"{folder}/{rank}-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        # SIGURG does nothing by default, so it cannot hurt a process that has since become another program.
        faulthandler.register(signal.SIGURG, descriptor, all_threads=True)

        def answer(bell: str) -> None:
            """With the GIL held. The signal reads frames as they change, and may crash a rank that is not hung."""
            with contextlib.suppress(OSError):
                while True:
                    with open(bell, "rb", buffering=0) as request:
                        request.read()
                    faulthandler.dump_traceback(descriptor)

        with contextlib.suppress(OSError, RuntimeError):
            with contextlib.suppress(FileExistsError):  # from before an exec
                os.mkfifo(bell := f"{folder}/{os.getpid()}.ask")
            _thread.start_new_thread(answer, (bell,))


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
