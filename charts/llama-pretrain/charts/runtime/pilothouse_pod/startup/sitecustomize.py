"""Hooks in each rank, for stack dumps and uncaught errors. Python imports this at start-up, through PYTHONPATH."""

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

        def answer(fifo: str) -> None:
            """Dumps with the GIL held. The signal's handler does not, and may crash a rank that is running."""
            with contextlib.suppress(OSError):
                while True:
                    with open(fifo, "rb", buffering=0) as request:
                        request.read()
                    faulthandler.dump_traceback(descriptor)

        with contextlib.suppress(OSError, RuntimeError):
            fifo = f"{folder}/{os.getpid()}.ask"
            with contextlib.suppress(FileExistsError):  # from before an exec
                os.mkfifo(fifo)
            _thread.start_new_thread(answer, (fifo,))


def _announce_uncaught_errors() -> None:
    """torch marks them only once the process group is up. Only a rank, and none of its children, leads a session."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.getsid(0) == os.getpid():
        report = sys.excepthook

        def announce(*error: object) -> None:
            report(*error)  # type: ignore[arg-type]
            print("[pilothouse] nothing caught that error", file=sys.stderr, flush=True)

        sys.excepthook = announce


def _run_the_images_sitecustomize() -> None:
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
    _run_the_images_sitecustomize()
