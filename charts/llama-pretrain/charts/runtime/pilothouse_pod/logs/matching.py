"""Which signature a message has, as it stands or in what it quotes."""

import functools
import re

from pilothouse_pod.logs import signatures
from pilothouse_pod.logs.signatures import Signature

_QUOTE_REACH = 600
EXCEPTION = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception)(?:\([\w.]+\))?(?:: |:?$)")
MERE_NOTE = re.compile(
    r"\w*Warning: |\bWARNING\b|(?<!=)\b(?:INFO|DEBUG)\b|^\[NeMo [WI] |^\[?[WI]\d{3,4} |^[Ww]arning\b"
)
_GRAVE_WARNING = re.compile(r"NCCL WARN|CUDA initialization: .* Error 80\d:")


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
    """Whether a warning or a log of progress merely holds the signature's words. c10d logs its waiting as INFO."""
    exempt = signature.start_up or signature in signatures.IN_CLUSTER or _GRAVE_WARNING.search(message)
    return not exempt and bool(MERE_NOTE.search(message))
