"""Gathering what a small copy is made from: for each phase its shrunken model, its tokenizer and a sample of data."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pilothouse.errors import PilothouseError
from pilothouse.local.machine import this_machine
from pilothouse.rehearsal import benchmarks, shrinking, small_run
from pilothouse.rehearsal.places import Places
from pilothouse.rehearsal.results import Check, Findings
from pilothouse.rehearsal.samples import TEXT_LENGTH, Sampler
from pilothouse.rehearsal.small_run import Inputs
from pilothouse.rehearsal.tokenizer import TokenizerCopy, copy_tokenizer
from pilothouse.values.rendering import Rendered
from pilothouse_pod.data.files import DataError
from pilothouse_pod.engines.stage_commands import tokenizer


def gather(real: Sequence[Rendered], token: str | None, folder: Path, findings: Findings) -> list[Inputs] | None:
    """Writes them to `folder`. None if the real ones of any phase are at fault."""
    found = {each.run.phase.name: Findings() for each in real}
    tokenizers = _tokenizers(real, token, folder, found)
    first, inputs = real[0].run, []
    for rendered in real:
        run, own = rendered.run, found[rendered.run.phase.name]
        if own.checks:
            continue
        assert run.model
        whole = shrinking.real_config(run.model, token, own)
        config = shrinking.shrunk(whole, run.model, imports=small_run.imports_weights(first))
        copy = tokenizers[run.phase.name]
        kind = {"reads_bytes": not copy.name, "templated": copy.has_template}
        with _failing_as_sample(own):
            length = TEXT_LENGTH * (2 if run.sequence_length > first.sequence_length else 1)
            sample = Sampler(run, Places(rendered), folder / "data", own, **kind).sample(length)
            own.checks.append(Check("sample", True, sample.summary))
            split = "" if len(this_machine().gpu_bytes) == 1 else small_run.split_of(run)  # two would use the CPUs
            tasks = benchmarks.settings_of(rendered, own)
            small = Inputs(run=run, config=config, tokenizer=copy, sample=sample, split=split, benchmarks=tasks)
            inputs.append(replace(small, plugin=rendered.plugin))
            own.changes[:0] = _changes(inputs[-1])
    findings.add(found)
    return inputs if len(inputs) == len(real) else None


@contextlib.contextmanager
def _failing_as_sample(findings: Findings) -> Iterator[None]:
    try:
        yield
    except (DataError, PilothouseError, OSError) as error:
        findings.checks.append(Check("sample", False, str(error)))


def _tokenizers(
    real: Sequence[Rendered], token: str | None, folder: Path, found: Mapping[str, Findings]
) -> dict[str, TokenizerCopy]:
    """By phase. All must have one vocabulary, so the stand-in serves either all of them or none."""
    by_name: dict[str, tuple[TokenizerCopy, Findings]] = {}
    copies: dict[str, TokenizerCopy] = {}
    for number, rendered in enumerate(real):
        run, own = rendered.run, found[rendered.run.phase.name]
        with _failing_as_sample(own):
            if tokenizer(run) not in by_name:
                said, target = Findings(), folder / (f"tokenizer-{number}" if number else "tokenizer")
                by_name[tokenizer(run)] = copy_tokenizer(run, Places(rendered), token, target, said), said
            copies[run.phase.name], said = by_name[tokenizer(run)]
            own.add({"": said})
    stand_in = next((each for each in copies.values() if not each.name), None)
    reached = next((each for each in copies.values() if each.name), None)
    if not (stand_in and reached):
        return copies
    runs = [each.run for each in real if each.run.phase.name in copies]
    lacks_template = any(run.task != "pretrain" and not copies[run.phase.name].name for run in runs)
    for name, copy in copies.items():
        if bool(copy.name) == lacks_template:
            copies[name] = stand_in if lacks_template else reached
            used = copies[name].name or "the one that reads bytes"
            found[name].warnings.append(f"so that all phases have one vocabulary, its copy's tokenizer is {used}")
    return copies


def _changes(inputs: Inputs) -> list[str]:
    run, name = inputs.run, inputs.tokenizer.name
    assert run.model
    experts = f", {shrinking.EXPERTS} experts" if run.model.experts else ""
    steps = small_run.LATER_STEPS if run.phase.parent else small_run.STEPS
    ranks = f"two ranks with {inputs.split.upper()}2" if inputs.split else "one rank"
    return [
        f"a {inputs.config['model_type']} of {shrinking.LAYERS} layers of width {shrinking.HIDDEN}{experts}, and the "
        f"real vocabulary of {run.model.vocab:,}" + (f", with the tokenizer {name}" if name else ""),
        f"{steps} steps of {inputs.sample.sequence_length}-token sequences on {ranks}, at a learning rate of "
        f"{small_run.LEARNING_RATE}",
    ]
