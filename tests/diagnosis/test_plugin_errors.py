"""Whose fault an error is, when a plugin's frames are in its traceback."""

import subprocess
import sys

import pytest

from pilothouse_keeper.evidence import COUNTS_IF_REPEATED, HARDWARE
from pilothouse_pod.telemetry.failures import FailureScanner

ECC = "CUDA error: uncorrectable ECC error encountered"
# `native` raises as torch's C++ does, with no frame of its own. One process forks for each case.
RANK = f"""
import errno, os, sys
from pilothouse_pod.engines.bridge.plugin_errors import reporting

def library(error):
    raise error

def default_step(error):
    library(error)

def native(error):
    future = __import__("_asyncio").Future(loop=__import__("asyncio").new_event_loop())
    future.set_exception(error)
    return future.result

ECC = {ECC!r}
for path in sys.argv[1:]:
    if not os.fork():
        sys.stderr = open(path + ".log", "w", buffering=1)
        with reporting(path):
            exec(compile(open(path).read(), path, "exec"))
        sys.exit()
    os.wait()
"""
CASES = {
    "raise RuntimeError(ECC)": "plugin_error",
    "assert False, 'NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus'": "plugin_error",
    "raise RuntimeError(f'WARNING: [rank3]: RuntimeError: {ECC}\\nNCCL WARN {ECC}')": "plugin_error",
    "int(ECC)": "plugin_error",
    "library(ConnectionResetError(104, 'Connection reset by peer'))": "plugin_error",
    "native(RuntimeError('The size of tensor a (2) must match the size of tensor b (3)'))()": "plugin_error",
    "import no_such_module": "plugin_error",
    "sys.exit(0)": "plugin_error",
    "native(RuntimeError(ECC))()": "gpu_fault",
    "library(RuntimeError(ECC))": "gpu_fault",
    "try: native(RuntimeError(ECC))()\nexcept Exception as error: raise error": "gpu_fault",
    "try: library(RuntimeError(ECC))\nexcept Exception as error: raise ValueError('mine') from error": "gpu_fault",
    "library(RuntimeError('NCCL communicator was aborted on rank 3'))": "peer_connection_lost",
    "native(RuntimeError('CUDA out of memory. Tried to allocate 4.00 GiB'))()": "gpu_out_of_memory",
    "library(OSError(107, 'Transport endpoint is not connected'))": "mount_lost",
    "library(RuntimeError('found NaN in local forward loss calculation'))": "loss_not_finite",
    "default_step(KeyError('tokens'))": "unrecognised",
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    files = {case: folder / f"{number}.py" for number, case in enumerate(CASES)}
    for case, file in files.items():
        file.write_text(f"x = 1\n{case}\n")
    subprocess.run([sys.executable, "-c", RANK, *files.values()], check=True)
    found = {}
    for case, file in files.items():
        scanner = FailureScanner()
        scanner.feed(file.with_suffix(".py.log").read_bytes(), 1.0)
        found[case] = [each.failure for each in scanner.suspects()]
    return found


@pytest.mark.parametrize(("case", "cause"), CASES.items())
def test_only_what_the_machine_raised_is_its_fault(failures, case, cause):
    assert failures[case][0].cause == cause
    if cause == "plugin_error":
        (only,) = failures[case]
        assert "plugin.py, line 2," in only.summary and cause not in HARDWARE + COUNTS_IF_REPEATED
