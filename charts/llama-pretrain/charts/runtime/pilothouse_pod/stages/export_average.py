"""What an average adds to an export: refusing checkpoints that do not belong together, and a check of its own.

No trainer ever held the average, so it has no losses to give back. Instead each checkpoint is converted alone and must
give back its own. The average must be the mean of those conversions, and score about as well as the worst of them.
"""

import shutil
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pilothouse_pod.checkpoints.store import CheckpointStore
from pilothouse_pod.engines.hf_losses import Scores, score
from pilothouse_pod.engines.tensor_files import TensorFiles
from pilothouse_pod.records.export_record import Check, ExportRecord
from pilothouse_pod.records.log_lines import say
from pilothouse_pod.records.proof import Agreement, read_proof
from pilothouse_pod.spec.identity import VOCABULARY
from pilothouse_pod.stages.export_check import ExportDiffersError, as_check, finite, judge

_ROUNDING = 2**-7  # the most that rounding to bf16 twice can add, as a share
# How far its loss may lie above the worst checkpoint's. The mean of weights that have not drifted apart lies below.
_DOUBTFUL_RISE, _CLEAR_RISE = 0.05, 0.5


def why_not(checkpoints: Sequence[Path]) -> str:
    """Empty if they may be averaged. The converter compares their architectures."""
    seen: dict[Path, Path] = {}
    vocabularies = {}
    for each in checkpoints:
        if seen.setdefault(each.resolve(), each) is not each:
            return f"training.export.average names {each} twice; name each checkpoint once"
        vocabularies[CheckpointStore(each.parent).ledger().inputs.get(VOCABULARY)] = each
    known = [str(each) for digest, each in vocabularies.items() if digest]
    if len(known) > 1:
        return f"{' and '.join(known)} were trained with different vocabularies; average checkpoints of one model"
    return ""


def check_average(
    draft: Path, record: ExportRecord, checkpoints: Sequence[Path], convert: Callable[[Path], Path | None]
) -> ExportRecord:
    """Adds the results to the record. One conversion at a time lies beside the average."""
    proofs = [read_proof(each) for each in checkpoints]
    last = next((each for each in reversed(proofs) if each), None)
    say("transformers scores the average")
    average = score(draft, tokens=last.tokens if last else ())
    if average.missing or average.failure:
        judge(draft, None, average)
    mean, checks, losses = _SampledMean(), [], []
    for checkpoint, proof in zip(checkpoints, proofs, strict=True):
        say(f"{checkpoint} is converted alone, to check the average")
        alone = convert(checkpoint)
        if not alone:
            raise ExportDiffersError(f"{checkpoint} could not be converted alone")
        mean.add(alone)
        sequences = list(dict.fromkeys((*average.tokens, *(proof.tokens if proof else ()))))
        scores = score(alone, tokens=sequences) if average.losses else average
        shutil.rmtree(alone)
        losses.append(_loss(_only(scores, average.tokens)))
        if not proof:
            say(f"warning: {checkpoint} is not checked, as it holds no losses to compare with")
        try:
            checks.append(as_check(judge(draft, proof, _only(scores, proof.tokens)) if proof else None))
        except ExportDiffersError as error:
            raise ExportDiffersError(f"of {checkpoint} alone, {error}") from None
    if name := mean.first_that_differs(draft):
        raise ExportDiffersError(f"its {name} is not the mean of the checkpoints'")
    say("a sample of each weight of the average is the mean of the checkpoints'")
    averaged = tuple(replace(each, **vars(check)) for each, check in zip(record.averaged, checks, strict=True))
    return replace(record, averaged=averaged, **vars(_verdict(_loss(average), losses, checks)))


def _verdict(loss: float | None, losses: Sequence[float | None], checks: Sequence[Check]) -> Check:
    known = [each for each in losses if each is not None]
    if loss is None or len(known) < len(losses):
        return Check()
    text = f"a loss of {loss:.4f}, where its checkpoints have {', '.join(f'{each:.4f}' for each in known)}"
    agreements = {each.agreement for each in checks}
    if not loss < max(known) + _CLEAR_RISE:
        raise ExportDiffersError(f"the average has {text}, so they have drifted too far apart")
    if loss > max(known) + _DOUBTFUL_RISE:
        say(f"warning: the average has {text}; try it before you use it")
        agreements.add(Agreement.DOUBTFUL.value)
    else:
        say(f"the average has {text}")
    trainer = next((each.trainer_loss for each in reversed(checks) if each.agreement), None)
    worst = next(each for each in (Agreement.DOUBTFUL.value, "", Agreement.SAME.value) if each in agreements)
    return Check(trainer_loss=trainer, export_loss=finite(loss), agreement=worst)


def _only(scores: Scores, tokens: Sequence[tuple[int, ...]]) -> Scores:
    by_sequence = dict(zip(scores.tokens, scores.losses, strict=True))
    return replace(scores, losses=tuple(by_sequence[each] for each in tokens if by_sequence))


def _loss(scores: Scores) -> float | None:
    return statistics.fmean(loss for each in scores.losses for loss in each) if scores.losses else None


class _SampledMean:
    """Of a few hundred numbers from each weight of several Hugging Face folders."""

    def __init__(self) -> None:
        self._count = 0
        self._sums: dict[str, Any] = {}
        self._norms: dict[str, float] = {}

    def add(self, folder: Path) -> None:
        self._count += 1
        for name, numbers in TensorFiles(folder).samples():
            self._sums[name] = self._sums.get(name, 0) + numbers
            self._norms[name] = self._norms.get(name, 0) + float(numbers.norm())

    def first_that_differs(self, folder: Path) -> str:
        found = dict(TensorFiles(folder).samples())
        for name in sorted(found.keys() ^ self._sums.keys()):
            return name
        for name, numbers in found.items():
            if not (numbers * self._count - self._sums[name]).norm() <= _ROUNDING * self._norms[name]:
                return name
        return ""
