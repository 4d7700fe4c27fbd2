"""Finds the signature of a message. An exception that matches none is classified by where and when it was raised."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from pilothouse_pod.records.artifact_format import UNKNOWN, Failure
from pilothouse_pod.telemetry import signatures
from pilothouse_pod.telemetry.signatures import Signature

_QUOTE_REACH = 600
EXCEPTION = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception)(?:\([\w.]+\))?(?:: |:?$)")
NOT_AN_ERROR = re.compile(
    r"\w*Warning: |\bWARNING\b|(?<!=)\b(?:INFO|DEBUG)\b|^\[NeMo [WI] |^\[?[WI]\d{3,4} |^[Ww]arning\b"
)
_SERIOUS_WARNING = re.compile(r"NCCL WARN|CUDA initialization: .* Error 80\d:")


@functools.lru_cache(maxsize=128)  # a warning that floods the log is matched once
def signature_of(message: str, cluster: bool) -> Signature | None:
    table = signatures.SIGNATURES if cluster else signatures.IN_LOGS
    return next((signature for signature in table if signature.matches(message)), None)


@functools.lru_cache(maxsize=128)
def signature_within(message: str, raised: bool) -> Signature | None:
    """The error that a logger, a C++ abort or another exception quotes, as if it had been raised."""
    message = message[:_QUOTE_REACH]
    starts = [found.end() for found in re.finditer(r"[:\]|-] +|:(?=\D)|(?<!\S)(?=[\w.]+Error\b)", message)]
    for start in (0, *starts[:12]):
        inner = re.sub(r"""^([\w.]+Error)\(['"]""", r"\1: ", message[start:])
        signature = signature_of(inner if EXCEPTION.match(inner) else f"RuntimeError: {inner}", False)
        if signature and (raised or not signature.start_up):  # an import that is logged was optional
            return signature
    return None


def is_note(message: str, signature: Signature) -> bool:
    """Whether the line is only a warning or an INFO line that happens to contain the signature's words."""
    # Start-up signatures count at any level, as c10d logs its waiting as INFO.
    exempt = signature.start_up or signature.final or signature in signatures.IN_CLUSTER
    return not (exempt or _SERIOUS_WARNING.search(message)) and bool(NOT_AN_ERROR.search(message))


# An error that is wrongly called permanent ends a run that a restart would have saved. So only the listed ones are.
_PROGRAM_ERROR = re.compile(
    r"(?:\w+\.)*(?:(?:Assertion|Value|Type|Key|Index|Attribute|Name|NotImplemented|ZeroDivision|Import|Syntax|Runtime"
    r"|UnboundLocal|FileNotFound|IsADirectory|NotADirectory|\w*Validation|\w*Config\w*|Interpolation\w*)Error"
    r"|MissingMandatoryValue|CheckpointingException|InstantiationException)(?::|$)"
)
_MACHINE_ERROR = re.compile(
    r"(?i)(?:cuda|hip|cudnn|driver) (?:\w+ )?(?:error|fail)|_STATUS_|nccl|nvml|nvshmem|gloo|socket|connect"
    r"|time[ds]? ?out|errno (?!2\]|2[01]\])|out of memory|exited unexpectedly|killed|https?://|temporar"
    r"|unavailable|try again"
)
_DAMAGED = re.compile(r"(?:\w+\.)*(?:EOF|Unpickling|JSONDecode|Safetensor|FileNotFound)Error\b")
# Each is searched in frames written as FILE:FUNCTION.
_COLLECTIVE = re.compile(r"distributed_c10d\.py|torch/cuda/")
_LOADING = re.compile(
    r":_?load_(?:\w*checkpoint\w*|state_dict)$|dist_checkpointing/(?:serialization\.py:load|strategies/.*:_?load)"
)
_BUILDING = re.compile(
    r"/(?:gpt_|indexed_|blend\w*)dataset\w*\.py:(?!__getitem__)|:_?build_\w*(?:datasets?|indices|index_mappings)$"
    r"|/datasets/load\.py:"
)
_CHECKING = re.compile(
    r"(?:config\w*|arguments|_args)\.py:|/(?:omegaconf|pydantic)/|argparse\.py:"
    r"|:(?:__post_init__|_?validate_(?:\w*args|\w*config\w*)|initialize_model_parallel)$"
)
BY_PLACE = ("bad_configuration", "checkpoint_mismatch", "dataset_unusable")  # fatal causes of `signature_by_place`


def lasts(exception: str) -> bool:
    """Whether a restart would raise it again, because it comes from the program or its input and not from a machine."""
    return bool(_PROGRAM_ERROR.match(exception) and not _MACHINE_ERROR.search(exception))


def signature_by_place(exception: str, frames: Sequence[str]) -> Signature | None:
    """Classifies an exception before the first step by the code that raised it. The innermost frame is the last."""
    if not frames or _COLLECTIVE.search(frames[-1]):
        return None
    loading = any(_LOADING.search(frame) for frame in frames)
    if loading and _DAMAGED.match(exception):
        return signatures.named("checkpoint_unreadable")
    if not lasts(exception):
        return None
    if _CHECKING.search(frames[-1]):
        return signatures.named("bad_configuration")
    if loading:
        return signatures.named("checkpoint_mismatch")
    if any(_BUILDING.search(frame) for frame in frames):
        return signatures.named("dataset_unusable")
    return None


def shape(text: str) -> str:
    """The text without its numbers, so that one error from several ranks compares equal."""
    return re.sub(r"\d+", "0", text)


def on_every_rank(failure: Failure) -> Failure | None:
    """What an unrecognised exception means, given that every rank raised it before the first step."""
    return as_start_up_error(failure) if failure.kind == UNKNOWN and lasts(failure.evidence) else None


def as_start_up_error(failure: Failure) -> Failure:
    known = signatures.EVERY_RANK
    return replace(failure, cause=known.cause, kind=known.kind, summary=known.summary, advice=known.advice)
