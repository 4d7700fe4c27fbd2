"""Validation on fixed examples, with a loss for each source and each named set. It takes the place of Bridge's.

Bridge's own remains for DPO's loss, for mock data and SQuAD, and wherever this one cannot run.
"""

import contextlib
import math
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from megatron.bridge.training import eval as evaluation
from megatron.core.utils import get_model_config

from pilothouse_pod.checkpoints import journal
from pilothouse_pod.data import example_sets, run_order, source_sets
from pilothouse_pod.data.example_sets import EARLIER, EXAMPLES_FILE, NAMED, SOURCE, TEXT, ExampleSet, Pass
from pilothouse_pod.engines.bridge import plugin_errors, proving, saving, scoring
from pilothouse_pod.engines.bridge.rank_zero import from_rank_0, say, warn
from pilothouse_pod.engines.command import ValidationOptions
from pilothouse_pod.engines.stage_commands import sets_file
from pilothouse_pod.records import exit_codes, prepared
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.log_lines import SCORING_FAILED, VALIDATING
from pilothouse_pod.records.set_loss import SetLoss
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.validation import FORWARD_SHARE, budget

_TELL_EVERY_S = 10
_COSTLY = 0.05  # of the training's time


def _obstacle(model: Any, options: ValidationOptions) -> str:
    if options.keeps_failing:
        return "two attempts in a row ended while they scored examples"
    return "CUDA graphs of this kind would record our pass" if scoring.is_recorded(model) else ""


def validate_on_fixed_examples(
    run: Run, options: ValidationOptions, trainer: proving.Trainer, loaded: Path | None, stream: Any, *, proved: bool
) -> None:
    """Call it on every rank, after the load. `stream` is the run's `StreamedData`, if it has one.

    `proved` says that the model has just scored a proof, so a forward pass works before the first step.
    """
    config = trainer.state.cfg
    sets = from_rank_0(lambda: _gather(run, options, trainer.state, loaded, stream))
    if not sets:
        return
    content = example_sets.dump(sets) if os.environ["RANK"] == "0" else b""

    def store(checkpoint: Path) -> None:
        (checkpoint / EXAMPLES_FILE).write_bytes(content)

    saving.when_finishing(store)
    if not run.validation.interval:
        return
    if why := from_rank_0(lambda: _obstacle(config.model, options)):
        warn(f"{why}, so Megatron-Bridge validates in its own way, with no loss for each set")
        return
    keeps_shape = from_rank_0(lambda: options.narrow_rows_fail)
    if keeps_shape:
        warn("an attempt ended while it tried shorter rows, so each validation example takes a whole sequence")
    validator = _Validator(run, options, trainer, sets, keeps_shape=keeps_shape)
    validator.start()
    if proved:
        validator.try_narrow_rows()


def _gather(run: Run, options: ValidationOptions, state: Any, loaded: Path | None, stream: Any) -> list[ExampleSet]:
    def read(file: Path) -> list[ExampleSet]:
        try:
            return [each for each in example_sets.read(file) if each.tokens.max() < state.cfg.model.vocab_size]
        except ValueError as error:
            warn(f"{error}, so the run goes on without its validation examples")
            return []

    stored = read(loaded / EXAMPLES_FILE) if loaded else []
    if not run.validation.interval:
        return stored
    try:
        now = _of_sources(run, options, state, stored, stream)
    except OSError:
        raise  # a failure of the mount, which a restart may fix
    except Exception as error:
        warn(f"no examples of the sources could be chosen ({error!r:.200}), so they have no loss of their own")
        now = []
    if run.validation.sets:
        named = read(Path(sets_file(run)))
        if not named:
            warn(f"{sets_file(run)} holds no examples, so the validation sets are the checkpoint's, if it has any")
        now += named or [each for each in stored if each.kind == NAMED]
    is_own = loaded is not None and loaded.parent == Path(run.checkpoint.folder)
    sets, changed = source_sets.carried(run, now, stored, is_own=is_own)
    if changed:
        warn(f"{_listed(changed)} is not scored as in {loaded}, so its loss does not compare with the earlier ones")
    return sets


def _of_sources(
    run: Run, options: ValidationOptions, state: Any, stored: Sequence[ExampleSet], stream: Any
) -> list[ExampleSet]:
    made = prepared.read(Path(options.prepared)) if options.prepared else None
    chooser = source_sets.Chooser(run, stored, made, _tokenizer(run, made))
    if run.data.chat:
        now = chooser.of_chat() if made and made.format > 1 else []
    elif stream:
        now = chooser.of_text(stream.held_out)
    else:
        splits = getattr(state.cfg.dataset, "split_matrix", None) if state.train_state.do_valid else None
        now = chooser.of_text(
            run_order.in_megatrons_order(run, made, splits[1] if splits and (made or run.data.paths) else None)
        )
    lacking = [name for name in (made.sources if made else ()) if name not in {each.name for each in now}]
    if now and lacking and not run.validation.paths:
        warn(f"no record of {_listed(lacking)} is held out, so it has no validation loss; give it a validation set")
    return now


def _listed(names: Sequence[str]) -> str:
    return names[0] + (f" (and {counted(len(names) - 1, 'other')})" if names[1:] else "")


def _tokenizer(run: Run, made: prepared.Prepared | None) -> Any:
    """None if there is none that says how many bytes the tokens stand for."""
    with contextlib.suppress(Exception):  # the tokenizers library raises a bare Exception
        from tokenizers import Tokenizer
        from transformers import AutoTokenizer

        if made:
            return Tokenizer.from_file(f"{made.folder}/{prepared.TOKENIZER}")
        if run.data.paths and run.data.tokenizer:
            loaded: Any = AutoTokenizer.from_pretrained(run.data.tokenizer, trust_remote_code=run.trust_remote_code)
            return loaded.backend_tokenizer
    return None


class _Work:
    """Sets, cut into the rows of this layout."""

    def __init__(self, sets: Sequence[ExampleSet], trainer: proving.Trainer, *, keeps_shape: bool) -> None:
        config, groups = trainer.state.cfg, trainer.groups
        self.sets, self.windows, length = sets, example_sets.windows_of(sets), config.model.seq_length
        rows = config.train.micro_batch_size * groups.dp.size() * scoring.group_size(config, trainer.model)
        multiple = length if keeps_shape else example_sets.width_multiple(length, groups.cp.size(), groups.tp.size())
        most = max(config.train.global_batch_size // rows, 1)
        self.passes = example_sets.passes_of(self.windows, length=length, multiple=multiple, rows=rows, most=most)
        self.tokens = sum(each.rows * each.width for each in self.passes)
        self.narrow_passes = [
            each._replace(rows=rows * length // each.width) for each in self.passes if each.width < length
        ]  # as small as they can be

    def empty_sums(self) -> Any:
        """For each row, the sum of its tokens' losses, and of those that are text."""
        return torch.zeros(self.passes[-1].first + self.passes[-1].rows, 2, device=torch.cuda.current_device())


class _Validator:
    def __init__(
        self,
        run: Run,
        options: ValidationOptions,
        trainer: proving.Trainer,
        sets: list[ExampleSet],
        *,
        keeps_shape: bool,
    ) -> None:
        self._run, self._options, self._trainer, self._state = run, options, trainer, trainer.state
        kinds = {each.kind for each in sets}
        # Which of the losses make up the overall one.
        self._overall = next(kind for kind in (SOURCE, NAMED, EARLIER) if kind in kinds)
        self._asks_bridge = self._state.train_state.do_valid and (run.task == "dpo" or self._overall != SOURCE)
        usual = [each for each in sets if each.kind != EARLIER or kinds == {EARLIER}]
        self._usual = _Work(usual, trainer, keeps_shape=keeps_shape)
        # Apart, so that a set has the same neighbours each time: in FP8 they decide how it is rounded.
        self._earlier = _Work([each for each in sets if each not in usual], trainer, keeps_shape=keeps_shape)
        self._earlier_every = max(1, math.ceil(sum(len(each.tokens) for each in self._earlier.sets) / budget(run)))
        self._newest: tuple[int, float] | None = None  # a step, and its overall loss

    def start(self) -> None:
        run, of_bridge = self._run, evaluation.evaluate

        def evaluate(*arguments: Any, **keywords: Any) -> Any:
            """Bridge prints and logs what this returns. With a third value that is true, it does neither."""
            if keywords.get("is_test"):
                return of_bridge(*arguments, **keywords)
            found = of_bridge(*arguments, **keywords) if self._asks_bridge else None
            overall = None if found and found[2] else self._validate()
            if found or overall is None:
                return found or (None, None, True)
            return {"lm loss": torch.tensor(overall)}, None, False

        evaluation.evaluate = evaluate
        self._state.train_state.do_valid, self._state.cfg.validation.eval_interval = True, run.validation.interval
        sets = self._usual.sets
        tokens, steps = sum(len(each.tokens) for each in sets), FORWARD_SHARE * self._usual.tokens / run.step_tokens
        text = f"a validation reads {tokens:,} tokens of {counted(len(sets), 'set')}, in the time of {steps:.2g} steps"
        if run.validation.sets and steps > max(_COSTLY * run.validation.interval, run.validation.batches):
            warn(f"{text}, every {run.validation.interval}; raise training.validation.interval, or give smaller sets")
        else:
            say(f"[pilothouse] {text}")

    def try_narrow_rows(self) -> None:
        """If a kernel cannot take them, that shows before there are steps to lose."""
        by_width = {each.width: (work, each) for work in (self._earlier, self._usual) for each in work.narrow_passes}
        if by_width:
            with self._in_journal("trying_rows", "tried_rows"):
                for work, each in by_width.values():
                    self._score_pass(work, each, work.empty_sums())
                torch.distributed.barrier()  # which waits for every rank's kernels

    @contextlib.contextmanager
    def _in_journal(self, begun: str, ended: str) -> Iterator[None]:
        """Pod 0 counts the attempts that end in between. So an error is never fatal, as the next takes another way."""
        self._tell(begun)
        try:
            with plugin_errors.reporting(), _undisturbed(self._trainer.model):
                yield
        except Exception as error:
            Path(self._options.output, f"scoring-error-{os.environ['RANK']}.txt").write_text(traceback.format_exc())
            proving.leave(SCORING_FAILED, f"in validation, {type(error).__name__}: {error}", exit_codes.FAULT)
        self._tell(ended)

    def _validate(self) -> float | None:
        """The overall loss; None if the run is to stop first."""
        run, step = self._run, self._state.train_state.step
        if self._newest and self._newest[0] == step:  # Bridge asks again after the last step
            return self._newest[1]
        is_due = step >= run.steps or step // run.validation.interval % self._earlier_every == 0
        works = [self._usual, *([self._earlier] if is_due and self._earlier.sets else [])]
        with self._in_journal("validating", "validated"):
            sums = self._score(works)
        if sums is None:
            return None
        losses, total, weights = [], 0.0, 0.0
        for each, (nats, of_text) in zip((each for work in works for each in work.sets), sums, strict=True):
            tokens = int(numpy.count_nonzero(each.marks))
            bits = of_text / math.log(2) / each.text_bytes if each.text_bytes else None
            losses.append(SetLoss(step, each.name, nats / tokens, bits))
            if each.kind == self._overall:
                weight = each.weight if each.kind == SOURCE else tokens
                total, weights = total + weight * nats / tokens, weights + weight
        if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:  # which has the loggers
            _log(self._state, losses)
        self._newest = step, total / weights
        return total / weights

    def _score(self, works: Sequence[_Work]) -> list[tuple[float, float]] | None:
        """Of each set, the sum of its tokens' losses, and of those that are text."""
        run, groups, told_at = self._run, self._trainer.groups, time.monotonic()
        left, sums = sum(work.tokens for work in works), list[tuple[float, float]]()
        # The pod's grace period has room for `batches`, and Bridge's own validation takes all of that.
        room = 0 if self._asks_bridge else run.validation.batches * run.step_tokens
        for work in works:
            found = work.empty_sums()
            for each in work.passes:
                if left > room and self._state.cfg.train.exit_signal_handler:  # both branches keep the ranks in step
                    if any(self._state.signal_handler.signals_received()):
                        say("[pilothouse] the validation is left out, so that the run saves in time")
                        return None
                else:
                    torch.distributed.barrier()
                if time.monotonic() > told_at + _TELL_EVERY_S:
                    told_at = time.monotonic()
                    say(f"{VALIDATING}{left:,}")
                self._score_pass(work, each, found)
                left -= each.rows * each.width
            if groups.tp.rank():  # they hold copies
                found.zero_()
            torch.distributed.all_reduce(found)
            of_set, columns = [each.of_set for each in work.windows], found[: len(work.windows)].cpu().numpy().T
            sums += zip(*(numpy.bincount(of_set, column).tolist() for column in columns), strict=True)
        return sums

    def _score_pass(self, work: _Work, each: Pass, found: Any) -> None:
        config, model, groups = self._state.cfg, self._trainer.model, self._trainer.groups
        size = config.train.micro_batch_size * config.model.seq_length // each.width
        positions = scoring.positions_of_this_rank(each.width, groups.cp).to(found.device)

        def forward(firsts: Iterator[int], chunk: Any) -> tuple[Any, Any]:
            first = next(firsts)
            rows = example_sets.rows_of(work.sets, work.windows, range(first, first + size), each.width)
            tokens, marks = (torch.from_numpy(part).to(found.device) for part in rows)

            def keep_sums(logits: Any) -> tuple[Any, dict[str, Any]]:
                losses = scoring.token_losses(logits, tokens[:, positions + 1], config.model.vocab_size, groups.tp)
                for column, is_scored in enumerate((marks[:, positions] > 0, marks[:, positions] == TEXT)):
                    found[first : first + size, column] = torch.where(is_scored, losses, 0).sum(1)
                return found.new_zeros(()), {}

            places = positions.repeat(size, 1)
            return chunk(input_ids=tokens[:, positions], position_ids=places, attention_mask=None), keep_sums

        firsts = range(each.first, each.first + each.rows, size)[groups.dp.rank() :: groups.dp.size()]
        scoring.run_forward(config, model, groups, forward, firsts, (size, each.width))

    def _tell(self, kind: str) -> None:
        if os.environ["RANK"] == "0":
            journal.add(Path(self._options.journal), journal.JournalEntry(kind))


@contextlib.contextmanager
def _undisturbed(model: Sequence[Any]) -> Iterator[None]:
    """The routers' jitter would draw from the run's random numbers, and new shapes would recompile its kernels."""
    jitters = [(config, config.moe_input_jitter_eps) for config in map(get_model_config, model)]
    for config, _ in jitters:
        config.moe_input_jitter_eps = None
    with torch.compiler.set_stance("force_eager"):
        yield
    for config, jitter in jitters:
        config.moe_input_jitter_eps = jitter


def _log(state: Any, losses: Sequence[SetLoss]) -> None:
    figures: dict[str, float] = {}
    for each in losses:
        sys.stdout.write(f"{each}\n")
        sys.stdout.flush()  # a line at a time, since the ranks share a pipe
        for title, value in (("validation", each.loss), ("bits per byte", each.bits_per_byte)):
            figures |= {} if value is None else {f"{title}/{each.name.lstrip('/')}": value}
    for key, value in figures.items() if state.tensorboard_logger else ():
        state.tensorboard_logger.add_scalar(key, value, losses[0].step)
    if state.wandb_logger:
        state.wandb_logger.log(figures, losses[0].step)
