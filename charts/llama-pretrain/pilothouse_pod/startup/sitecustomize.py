"""Signal handlers for a rank. Python imports this at start-up, through PYTHONPATH."""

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


def _tell_bridge_of_sigterm() -> None:
    """Megatron-Bridge v0.5.0 asks its handler after each step whether SIGTERM came, but never installs that handler.

    So train.exit_signal_handler alone saves nothing. This can go once v0.6.0, which installs it, is our oldest.
    """
    import signal

    def received(number: int, _: object) -> None:
        if module := sys.modules.get("megatron.bridge.training.utils.sig_utils"):
            module.DistributedSignalHandler._signal_received = property(lambda _: True, lambda *_: None)
        else:
            sys.exit(128 + number)

    signal.signal(signal.SIGTERM, received)


def _run_the_one_this_hides() -> None:
    from importlib.machinery import PathFinder

    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


try:
    _dump_stacks_on_request()
    if os.environ.pop("PILOTHOUSE_TELL_BRIDGE_OF_SIGTERM", None):
        _tell_bridge_of_sigterm()
finally:
    _run_the_one_this_hides()
