"""How a run tests its own checkpoints. It stores a proof with each, and checks that of the one it starts from.

A long run also saves after its first steps, and restarts from that. Rank 0 tells pod 0 what happened through the
journal, which is on that pod's disk.
"""

import dataclasses
import functools
import inspect
import itertools
import os
import statistics
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from pilothouse_pod.checkpoints import journal
from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.engines.bridge import plugin_traces, rope, saving, scoring
from pilothouse_pod.engines.bridge.rank_zero import from_rank_0, report, say, warn
from pilothouse_pod.engines.bridge.saved import Saved, computes_alike
from pilothouse_pod.engines.command import ProofOptions
from pilothouse_pod.records import exit_codes, log_lines
from pilothouse_pod.records.checkpoint_files import MEGATRON
from pilothouse_pod.records.log_lines import Incident
from pilothouse_pod.records.proof import Agreement, LossComparison, Proof, compare, read_proof, write_proof
from pilothouse_pod.spec.checkpoints import LONG_RUN_S, STEPS_BEFORE_RESUME_TEST
from pilothouse_pod.spec.run import Run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer:
    """What Bridge's `train` is given."""

    state: Any
    model: list[Any]
    optimizer: Any
    data: Any
    groups: Any


def prove_checkpoints(run: Run, options: ProofOptions, trainer: Trainer, loaded: Saved | None) -> bool:
    """Call it on every rank, after the load and before the first step. Returns whether the model has scored."""
    if setting := scoring.obstacle(trainer.state.cfg.model):
        warn(f"with {setting} a loss cannot be repeated, so this run does not test its checkpoints")
        return False
    return _Prover(run, options, trainer).start(loaded)


class _Prover:
    def __init__(self, run: Run, options: ProofOptions, trainer: Trainer) -> None:
        self._run, self._options, self._trainer, self._config = run, options, trainer, trainer.state.cfg
        self._blank = Proof(
            precision=run.precision,
            model=options.model_overrides,
            setup=f"{run.layout.label()} in {run.precision} on {run.image}",
            writer=options.release,
            background=bool(self._config.checkpoint.async_save),
        )
        self._unsaved: dict[int | None, Proof] = {}  # by step
        self._scored_step = 0
        self._step_ends: list[float] = []
        self._testing_step = 0

    def start(self, loaded: Saved | None) -> bool:
        proof = from_rank_0(lambda: read_proof(loaded.path) if loaded else None)
        if proof and max(map(max, proof.tokens)) >= self._config.model.vocab_size:
            proof = None
        # Those of an import are not the run's data.
        tokens = proof.tokens if proof and self._is_own(loaded) else None
        tokens = tokens or from_rank_0(lambda: scoring.first_sequences(self._trainer.data))
        if not tokens:
            warn("its batches have no `tokens` to score, so this run does not test its checkpoints")
            return False
        self._blank = dataclasses.replace(self._blank, tokens=tokens)
        # Even with nothing to compare: if scoring does not work here, that shows before there are steps to lose.
        self._blank = self._score(proof.tokens if proof else tokens)
        if loaded and proof:
            self._judge(loaded, proof, compare(proof.losses, self._blank.losses, proof.precision, self._run.precision))
        self._score_before_saves()
        if not proof or (proof.writer, proof.background) != (self._blank.writer, self._blank.background):
            self._test_a_resume()
        return True

    def _is_own(self, loaded: Saved | None) -> bool:
        return loaded is not None and loaded.path.parent == Path(self._run.checkpoint.folder)

    def _score(self, tokens: scoring.Tokens, *, after_a_step: bool = False) -> Proof:
        """Pod 0 turns scoring off if it keeps failing, so an error here must lead to a restart and never be fatal."""
        trainer = self._trainer
        self._tell(JournalEntry("scoring"))
        try:
            if after_a_step:
                scoring.gather_weights(self._config, trainer.model, trainer.optimizer)
            score = functools.partial(scoring.score, self._config, trainer.model, trainer.groups, tokens)
            found = plugin_traces.scored(self._run.plugin, self._blank, score, trainer.model, self._config.model)
        except Exception as error:
            Path(self._options.output, f"scoring-error-{os.environ['RANK']}.txt").write_text(traceback.format_exc())
            leave(log_lines.SCORING_FAILED, f"{type(error).__name__}: {error}", exit_codes.FAULT)
        self._tell(JournalEntry("scored"))
        return found

    def _judge(self, loaded: Saved, proof: Proof, found: LossComparison) -> None:
        step, own = MEGATRON.step_of(loaded.path.name) or 0, self._is_own(loaded)
        same_code = (proof.model, proof.plugin) == (self._blank.model, self._blank.plugin)
        same_model = same_code and computes_alike(self._config.model, loaded)
        if found.agreement is Agreement.SAME:
            name = f"the checkpoint of step {step}" if own else str(loaded.path)
            say(f"[pilothouse] {name} gives back the trainer's loss: {found}")
            if own:
                self._tell(JournalEntry("reproduced", step))
        elif rope.asked_for(self._run) and rope.differs(self._config.model, loaded.config["model"]):
            say(f"[pilothouse] {loaded.path} was trained with another RoPE, and with this one gives {found}")
        elif found.agreement is Agreement.DOUBTFUL or not same_model:
            why = (
                "rounding may explain that"
                if same_model
                else "the changed settings or code of the model may explain that"
            )
            self._report(log_lines.DOUBT, step, f"{loaded.path} gives {found}; {why}, so the run goes on")
        else:
            self._reject(loaded, proof, f"{loaded.path} does not give back the loss that was stored with it: {found}")

    def _reject(self, loaded: Saved, proof: Proof, text: str) -> NoReturn:
        import torch

        mark, code = log_lines.LOSS_MISMATCH, exit_codes.FATAL
        if not self._is_own(loaded):
            text += ". Start from other weights"
        elif proof.setup != self._blank.setup:  # the fault may be in this load, so the checkpoint stays
            text += f". It was saved with {proof.setup}; go back to that, or to an earlier checkpoint"
        else:
            self._tell(JournalEntry("rejected", MEGATRON.step_of(loaded.path.name) or 0, text=text))
            text += ". It is set aside"
            if proof.background and not self._options.fell_back:
                mark, code = log_lines.BACKGROUND_MISMATCH, exit_codes.FAULT
        torch.distributed.barrier()  # or a rank could end the pod before rank 0 has written to the journal
        leave(mark, text, code)

    def _score_before_saves(self) -> None:
        state = self._trainer.state

        def score() -> None:
            state.timers("interval-time").stop()  # or the next step would seem slow
            proof = self._score(self._blank.tokens, after_a_step=True)
            state.timers("interval-time").start()
            self._scored_step = state.train_state.step
            if os.environ["RANK"] == "0":
                self._unsaved[self._scored_step] = proof

        def store_proof(checkpoint: Path) -> None:
            if proof := self._unsaved.pop(MEGATRON.step_of(checkpoint.name), None):
                write_proof(checkpoint, proof)

        saving.before_saving(score)
        saving.when_finishing(store_proof)

    def _test_a_resume(self) -> None:
        """It trains one more step after the save, since a save in the background must hold up beside that."""
        from megatron.bridge.training import train

        decide, progress = train.checkpoint_and_decide_exit, self._trainer.state.train_state

        def decide_or_test(*arguments: Any, **keywords: Any) -> bool:
            if decide(*arguments, **keywords):
                return True
            if self._testing_step:
                say(log_lines.TESTING_A_RESUME)
                return True
            self._step_ends.append(time.monotonic())
            if len(self._step_ends) == STEPS_BEFORE_RESUME_TEST:
                if not from_rank_0(self._is_long):
                    train.checkpoint_and_decide_exit = decide
                    return False
                self._testing_step = progress.step
                text = "the run saves and restarts, to test that it can resume; this does not count as a failure"
                self._report(log_lines.RESUME_TEST, progress.step, text)
                if self._scored_step != progress.step:  # Bridge's save takes the same arguments, by name
                    train.save_checkpoint_and_time(**inspect.signature(decide).bind(*arguments, **keywords).arguments)
            return False

        train.checkpoint_and_decide_exit = decide_or_test

    def _is_long(self) -> bool:
        ends, steps_left = self._step_ends, self._run.steps - self._trainer.state.train_state.step
        measured_s = statistics.median(end - start for start, end in itertools.pairwise(ends))
        return bool(steps_left > 1 and steps_left * max(measured_s, self._run.checkpoint.cost.step_s) > LONG_RUN_S)

    def _report(self, kind: str, step: int, text: str) -> None:
        report(self._options.journal, Incident(kind, step, text))

    def _tell(self, entry: JournalEntry) -> None:
        if os.environ["RANK"] == "0":
            journal.add(Path(self._options.journal), entry)


def leave(mark: str, text: str, code: int) -> NoReturn:
    """A normal exit could wait for ranks that are in a collective."""
    sys.stdout.flush()
    sys.stderr.write(f"{mark}{' '.join(text.split()):.900}\n")
    sys.stderr.flush()
    os._exit(code)
