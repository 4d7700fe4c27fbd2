"""Tells a plugin's own errors from the faults that only pass through it, and reports them with their line."""

import contextlib
import dis
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.log_lines import PLUGIN_FAILED
from pilothouse_pod.spec.plugin import PLUGIN_FILE

# What torch, its libraries and Megatron's own checks raise for a GPU, the network, a peer, a worker or a NaN.
_OF_A_MACHINE = re.compile(
    r"(?i)\b(?:cuda|hip|cudnn|cublas|driver)\W+(?:\w+ )?(?:error|fail)|cuda_?error|_STATUS_|nccl|nvml|nvshmem"
    r"|(?:deep|hybrid).?ep\b|\bECC\b|\bXid\b|no CUDA GPUs|socket|connection|time[ds]? ?out|out of memory|shared memory"
    r"|nvlink|gloo|can't allocate|DataLoader worker \(pid|found (?:NaN|Inf)|Unexpected result"
)
_OF_A_MOUNT = re.compile(r"\[Errno (?:5|12|24|28|30|107|116|122)\]")  # such as EIO, ENOSPC and a dead FUSE mount
_OF_A_GRAPH = re.compile("by an inplace operation|does not require grad|through the graph a second time|scalar outputs")
OWN_CODE: list[str] = []  # the plugin's file, and the folders that it has added to sys.path


class HookError(Exception):
    """A hook has the wrong form, or does what it may not."""

    def __init__(self, hook: str | None, text: str) -> None:
        super().__init__(f"{hook}: {text}" if hook else text)
        self.hook = hook


def is_own(file: object) -> bool:
    return isinstance(file, str) and file.startswith(tuple(OWN_CODE))


@contextlib.contextmanager
def reporting(path: str = "") -> Iterator[None]:
    """Ends the rank on an error of the plugin's, and lets any other pass. The entry gives its `path`.

    Use it again within any `try` around the model, whose hooks may be the plugin's.
    """
    if path:
        OWN_CODE.append(path)
    try:
        yield
    except (Exception, SystemExit) as error:
        place = _place(error, OWN_CODE[0]) if OWN_CODE else ""
        if not place:
            raise
        # The supervisor reads no error in a line with this prefix, whatever hardware it speaks of.
        lines = [f"[pilothouse] {line}" for line in "".join(traceback.format_exception(error)).splitlines()]
        what = str(error) if isinstance(error, HookError) else f"{type(error).__name__}: {error}"
        what = re.sub(r"\[rank\d+\]:|Traceback \(most recent call last\)", "", " ".join(what.split()))
        lines.append(f"{PLUGIN_FAILED}[rank {os.environ.get('RANK', 0)}] {place}: {what:.3000}\n")
        sys.stdout.flush()
        sys.stderr.write("\n".join(lines))
        sys.stderr.flush()
        os._exit(exit_codes.FATAL)  # a normal exit could wait for ranks that are in a collective


def _place(error: BaseException, path: str) -> str:
    """Empty if the error is not the plugin's."""
    if isinstance(error, HookError):
        return _definition_of(error.hook, path)
    if _is_a_fault(error):
        return ""
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        if frame.filename == path:
            is_ours = isinstance(error, SystemExit) and error.code == exit_codes.FATAL and frame is not frames[-1]
            return "" if is_ours else f"{PLUGIN_FILE}, line {frame.lineno}, in {frame.name}"
        if frame.name == "default_step":
            return ""
    # Autograd keeps no frame of the code that built the graph.
    if hasattr(sys.modules.get("plugin"), "forward_step") and _OF_A_GRAPH.search(str(error)):
        return f"{_definition_of('forward_step', path)}, in the backward pass"
    return ""


def _definition_of(hook: str | None, path: str) -> str:
    lines = enumerate(Path(path).read_text("utf-8").split("\n"), 1)
    found = next((number for number, line in lines if re.match(rf"\s*(def )?{hook}\b", line)), None)
    return f"{PLUGIN_FILE}, line {found}" if found else PLUGIN_FILE


def _is_a_fault(error: BaseException | None) -> bool:
    """Whether it, or an error that led to it, came from the machine. The plugin's own `raise` never does."""
    seen: list[BaseException] = []
    while error and error not in seen:
        of_a_machine = isinstance(error, RuntimeError) and _OF_A_MACHINE.search(str(error))
        of_a_mount = isinstance(error, OSError) and _OF_A_MOUNT.match(str(error))
        is_torchs = type(error).__name__.startswith(("Dist", "Accelerator"))
        if (of_a_machine or of_a_mount or is_torchs) and not _raised_by_it(error.__traceback__):
            return True
        seen.append(error)
        error = error.__cause__ or error.__context__
    return False


def _raised_by_it(trace: TracebackType | None) -> bool:
    """By a statement of the plugin's. A call into torch's C++ also leaves the caller's frame as the last."""
    while trace and trace.tb_next:
        trace = trace.tb_next
    if not trace or not is_own(trace.tb_frame.f_code.co_filename):
        return False
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
