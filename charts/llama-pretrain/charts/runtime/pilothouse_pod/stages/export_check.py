"""Whether an unfinished export gives back the losses in its checkpoint's proof."""

import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.engines.hf_losses import Scores, score
from pilothouse_pod.records.export_record import UNEXPRESSED, Check
from pilothouse_pod.records.log_lines import say
from pilothouse_pod.records.proof import Agreement, LossComparison, Proof, compare


class ExportDiffersError(Exception):
    """There is clear evidence that the export is not the model that was trained."""


def score_adapter(draft: Path, proof: Proof, base: str, convert_base: Callable[[], Path | None]) -> Scores:
    """The pod has no weights from the Hub, so a base that is not a Hugging Face folder is converted for the purpose."""
    if base.startswith("/") and any(Path(base).glob("*.safetensors")):
        return score(Path(base), adapter=draft, tokens=proof.tokens)
    converted = convert_base()
    if not converted:
        return Scores(failure="its base could not be converted")
    scores = score(converted, adapter=draft, tokens=proof.tokens)
    shutil.rmtree(converted)
    return scores


def judge(draft: Path, proof: Proof | None, scores: Scores) -> LossComparison | None:
    """None if nothing could be compared. Only clear evidence raises; anything else warns."""
    unexpressed = (draft / UNEXPRESSED).read_text() if (draft / UNEXPRESSED).exists() else ""
    if scores.missing:
        missing = f"transformers does not find {len(scores.missing)} of its weights, such as {scores.missing[0]}"
        if not unexpressed:
            raise ExportDiffersError(missing)
        scores = Scores(failure=missing)
    if scores.failure or not proof:
        say(f"warning: the export is not checked, as transformers could not score it ({scores.failure})")
        return None
    found = compare(proof.losses, scores.losses, proof.precision)
    if proof.hooked and found.agreement is Agreement.SAME:
        say("warning: the export has the right weights, but not the hooks by which training.plugin changed the loss")
        return replace(found, agreement=Agreement.DOUBTFUL)
    if found.agreement is Agreement.SAME:
        say(f"the export gives back the trainer's loss: {found}")
    elif unexpressed:
        say(f"warning: the export gives {found}, as its config does not say {unexpressed}; edit that before you use it")
        return replace(found, agreement=Agreement.DOUBTFUL)
    elif proof.plugin:
        say(f"warning: the export gives {found}, and lacks the code that training.plugin put in the model")
        return replace(found, agreement=Agreement.DOUBTFUL)
    elif found.agreement is Agreement.DOUBTFUL:
        say(
            f"warning: the export gives {found}, which is more than rounding usually explains; try it before you use it"
        )
    else:
        raise ExportDiffersError(f"it does not give back the trainer's loss: transformers computes {found}")
    return found


def as_check(found: LossComparison | None) -> Check:
    if not found:
        return Check()
    return Check(trainer_loss=finite(found.expected), export_loss=finite(found.found), agreement=found.agreement.value)


def finite(loss: float) -> float | None:
    """JSON has no NaN."""
    return loss if math.isfinite(loss) else None
