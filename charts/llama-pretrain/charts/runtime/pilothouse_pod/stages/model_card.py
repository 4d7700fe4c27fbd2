"""An export's README.md, which says in words what its record holds."""

import json
import re
from collections.abc import Iterator, Mapping

from pilothouse_pod.records.export_record import RECORD, ExportRecord
from pilothouse_pod.records.lineage import AVERAGE, ESTIMATED, IMPORTED, RECORDED, RUN, Period, Weights
from pilothouse_pod.spec.run import OPTIMIZER, SCHEDULE

CARD = "README.md"
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"
_TOOK = {OPTIMIZER: "weights and optimizer", SCHEDULE: "weights, optimizer and schedule"}


def model_card(record: ExportRecord, *, adapter: bool) -> str:
    everyone = (record, *record.parents)
    by_key = {each.key: each for each in everyone}
    about = "about " if any(each.counted == ESTIMATED for each in everyone) else ""
    total = f"In all it was trained on {about}{record.total_tokens:,} tokens"
    if any(not each.counted for each in everyone):
        total += ", beside those of the weights below that have no count"
    what = "a LoRA adapter" if adapter else "a model with its adapter merged in" if record.merged else "a model"
    blocks = [_front_matter(record, adapter), f"# {_title(record)}", f"This is {what}. {total}.", "## Lineage"]
    for each in reversed(everyone):
        if each.periods and any(other.id == each.id and other.step > each.step for other in everyone):
            blocks += [f"### {_title(each)}", f"{each.tokens:,} tokens into the run that is described at a later step."]
        else:
            blocks += [f"### {_title(each)}", *_described(each, by_key)]
    blocks += ["## Check", _checked(record), f"Pilothouse wrote this card. `{RECORD}` has the same facts for programs."]
    return "\n\n".join(blocks) + "\n"


def _front_matter(record: ExportRecord, adapter: bool) -> str:
    """The Hub rejects a card whose base model or dataset is not a name of its own. JSON's values are also YAML's."""
    everyone = (record, *record.parents)
    imported = [each.location for each in everyone if each.kind == IMPORTED]
    bases = [name for name in ([record.base] if adapter else imported) if re.fullmatch(_HUB_NAME, name, re.ASCII)]
    sources = (source.name for each in everyone for period in each.periods for source in period.data)
    datasets = (re.match(f"hf://datasets/({_HUB_NAME})", name, re.ASCII) for name in sources)
    relation = "adapter" if adapter else "merge" if len(bases) > 1 else "finetune"
    metadata = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["pilothouse"],
        "base_model": bases,
        "base_model_relation": relation if bases else "",
        "datasets": sorted({found[1] for found in datasets if found}),
    }
    return "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value), "---"])


def _title(weights: Weights) -> str:
    if weights.kind == AVERAGE:
        return f"An average of {len(weights.made_from)} checkpoints, by {_code(weights.run)}"
    if weights.kind == RUN:
        return f"{_code(weights.run or weights.location)} at step {weights.step:,}"
    return _code(weights.location)


def _described(weights: Weights, by_key: Mapping[str, Weights]) -> Iterator[str]:
    parents = [_title(by_key[key]) for key in weights.made_from if key in by_key]
    if weights.kind == AVERAGE:
        yield "\n".join(["Each weight is the mean, taken in fp32, of:", "", *(f"- {each}" for each in parents)])
        return
    if not weights.counted:
        yield f"{'Imported weights. ' if weights.kind == IMPORTED else ''}How they were trained is not recorded."
        return
    lines = [f"- Phase {_code(weights.phase)} of the programme {_code(weights.programme)}"] if weights.phase else []
    lines += [f"- Began with the {_TOOK.get(weights.inherited, 'weights')} of {each}" for each in parents]
    if not parents and weights.counted == RECORDED:
        lines.append("- Began with random weights")
    estimated = ", estimated from its last settings" if weights.counted == ESTIMATED else ""
    lines += [f"- Task: {_code(weights.task)}", f"- Tokens: {weights.tokens:,}{estimated}"]
    before = Period()
    for period, span in weights.spans():
        lines += [f"- {span.words.capitalize()}:", *(f"  - {line}" for line in _changes(before, period))]
        before = period
    yield "\n".join(lines)


def _changes(before: Period, period: Period) -> Iterator[str]:
    if period.data != before.data:
        shares = (f"{_code(each.name)}{f' (weight {each.weight:g})' if each.weight else ''}" for each in period.data)
        yield f"Data: {', '.join(shares)}"
    elif not (before.settings or period.data):
        yield "Data: none of the user's own, but the trainer's made-up tokens or sample examples"
    old, new = before.settings, period.settings
    changed = [key for key in new | old if old.get(key) != new.get(key)]
    if changed:
        words = (_code(f"{key}={new.get(key, 'null')}") for key in changed)
        yield f"{'Changed' if old else 'Settings'}: {', '.join(words)}"
    if period.skipped != before.skipped:
        yield f"Skipped: {', '.join(span.words for span in period.skipped) or 'none'}"


def _checked(record: ExportRecord) -> str:
    if not record.agreement or record.export_loss is None or record.trainer_loss is None:
        return "These files were not compared with the trainer."
    trainer = "the trainer, with the last of the averaged checkpoints," if record.averaged else "the trainer"
    doubt = "" if record.agreement == "same" else " **The check was in doubt, so try the model before you use it.**"
    return (
        f"On a few training sequences, `transformers` gives these files a loss of {record.export_loss:.4f}, and "
        f"{trainer} gave {record.trainer_loss:.4f}. That tests the conversion, and not the model's quality.{doubt}"
    )


def _code(text: str) -> str:
    """On one line, between more backticks than it has in a row, nothing in it is Markdown or HTML."""
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"
