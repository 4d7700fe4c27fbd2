"""The evaluation's entry point: it exports each checkpoint that is due, scores it with lm-eval, and records that."""

import argparse
import functools
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.checkpoints import holding, lineage, readers, resume, resume_point, scored
from pilothouse_pod.checkpoints.store import Stored
from pilothouse_pod.engines.curves.scores import add_scores
from pilothouse_pod.engines.stage_commands import stage_files
from pilothouse_pod.node import hub
from pilothouse_pod.node.environment import launcher_env
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import exit_codes, jsonform, scores, task_inputs
from pilothouse_pod.records.export_record import RECORD
from pilothouse_pod.records.lineage import RUN
from pilothouse_pod.records.log_lines import say, say_made
from pilothouse_pod.records.redaction import WEBHOOK
from pilothouse_pod.records.scores import MOST_TRIES, Standing, StepScores, Unscored
from pilothouse_pod.records.whole_file import write_whole
from pilothouse_pod.spec.run import Export, Run
from pilothouse_pod.stages import evaluation_reference, export
from pilothouse_pod.stages.evaluation_harness import Job, Progress
from pilothouse_pod.stages.evaluation_programs import ProgramError, Programs
from pilothouse_pod.telemetry.webhook import Alert, Webhook

_MOST_ON_DISK = 20e9  # a larger export goes to the run's folder, since a pod that fills its node's disk is evicted


def run_evaluation(pod: Pod, arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--on-demand", action="store_true", help="also the newest step, and tasks that were given up")
    parser.add_argument("--step", type=int)
    asked, run = parser.parse_args(arguments), pod.run
    if run.refusals or not run.evaluation.tasks:
        return exit_codes.refuse("; ".join(run.refusals) or "training.evaluation.tasks is not set")
    store = resume_point.store_of(run)
    if asked.step and (reason := resume.no_such_step(store, asked.step, foreign=True)):
        return exit_codes.refuse(reason)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(exit_codes.INTERRUPTED))
    failures = []
    with tempfile.TemporaryDirectory(dir=pod.scratch, ignore_cleanup_errors=True) as scratch:
        evaluator = _Evaluator(pod, Path(scratch), on_demand=asked.on_demand or asked.step is not None)
        for step in [asked.step] if asked.step is not None else _steps(run, asked.on_demand):
            try:
                failures += [f"{each.asked} at step {step}: {each.reason}" for each in evaluator.score(step)]
            except exit_codes.ConfigError as error:
                return exit_codes.refuse(str(error))
            except (OSError, ValueError, ProgramError) as error:
                failures.append(f"step {step}: {error}")
            _compare_with_reference(run)
        _compare_with_reference(run)  # which may have been scored further meanwhile
    if asked.on_demand:  # whatever W&B has missed
        _add_to_curves(run)
    holding.settle(store, run, exported=Path(run.export.folder, RECORD).exists())
    for failure in failures:
        say(f"warning: could not score {failure}")
    return exit_codes.FAULT if failures else 0


def _steps(run: Run, on_demand: bool) -> Iterator[int]:
    """Each once, oldest first, with those that fall due meanwhile."""
    store, tried, more = resume_point.store_of(run), set[int](), set[int]()
    if on_demand:
        present = [each.step for each in store.stored() if each.sound]
        more = {save.step for save in store.saves() if scores.is_to_be_scored(save, run) and save.step in present}
        more.update(present[-1:])
    while left := {*scored.waiting_steps(run), *more} - tried:
        tried.add(min(left))
        yield min(left)


class _Evaluator:
    def __init__(self, pod: Pod, scratch: Path, *, on_demand: bool) -> None:
        self._pod, self._run, self._on_demand = pod, pod.run, on_demand
        self._folder, self._store = scored.folder_of(pod.run), resume_point.store_of(pod.run)
        self._programs = Programs(pod.run, launcher_env(pod, os.environ, {}, say), scratch)
        self._has_data = self._has_hub_files = False
        self._drafts = self._folder / f"scratch-{'on-demand' if on_demand else 'job'}"
        shutil.rmtree(self._drafts, ignore_errors=True)  # of a pod that was killed

    def score(self, step: int) -> list[Unscored]:
        """Returns what it tried and could not score."""
        run = self._run
        with readers.reading(self._store.at(step).path):
            record = self._record_of(self._store.at(step))
            tries = {each.asked: each.tries for each in record.unscored}
            tasks = record.lacking(run.evaluation.tasks, float("inf") if self._on_demand else MOST_TRIES)
            if self._on_demand:
                tasks += self._edited(record)
            if not tasks:
                return []
            if self._on_demand:
                self._bring_data()  # so that a wrong name leaves no record
            say(f"scoring step {step} on {', '.join(tasks)}")
            tasks.sort(key=lambda task: tries.get(task, 0))  # one that killed the pod must not block the others again
            results = self._folder / f"step-{step}"
            results.mkdir(parents=True, exist_ok=True)
            self._programs.log.clear()
            self._write(_with_failures(record, tasks, ""))  # so that the try counts if the pod is killed
            try:
                for progress in self._export_and_score(record, tasks, results, is_retry=all(map(tries.get, tasks))):
                    if progress.done:
                        record = _with_outcome(record, progress)
                    self._write(record if progress.done else _with_failures(record, [progress.task], ""))
            except SystemExit:  # a stop costs no try
                self._write(record)
                raise
            finally:
                with suppress(OSError):
                    write_whole(results / "log.txt", "".join(f"{line}\n" for line in self._programs.log).encode())
                if step and self._digest(step) != record.checkpoint:
                    say(f"the run has gone back to before step {step}, so its scores are withdrawn")
                    scored.withdraw(self._folder, step)
        if not scored.record_of(self._folder, step):
            return []
        if record.scores:
            _add_to_curves(run)
            say_made(f"step {step}: {', '.join(f'{each.task} {each.value:.4g}' for each in record.scores)}")
        failed = [each for each in record.unscored if each.asked in tasks]
        self._tell_of_giving_up(step, failed)
        return failed

    def _digest(self, step: int) -> str:
        """Its save's comes first, so that the tries of a checkpoint with a damaged index run out."""
        save = self._store.save(step)
        with suppress(FileNotFoundError):
            return (save and save.digest) or self._store.at(step).digest()
        return ""

    def _record_of(self, checkpoint: Stored) -> StepScores:
        run, step = self._run, checkpoint.step
        digest, record = self._digest(step), scored.record_of(self._folder, step)
        if record and record.checkpoint == digest:
            return self._after_a_kill(record)
        if record:
            scored.withdraw(self._folder, step)
        made = lineage.of_checkpoint(run, checkpoint.path)
        phases = [each.phase for each in (*reversed(made.parents), made) if each.kind == RUN and each.phase]
        chat = run.task != "pretrain" and bool(run.data.chat or "data.chat" in self._store.ledger().settings)
        return StepScores(step=step, checkpoint=digest, tokens=made.total_tokens, phases=tuple(phases), chat=chat)

    def _after_a_kill(self, record: StepScores) -> StepScores:
        """A pod that is killed can neither give the reason nor say that it was the last try."""
        why = "its pod was killed, perhaps for want of memory"
        unscored = {each: replace(each, reason=each.reason or why) for each in record.unscored}
        record = replace(record, unscored=tuple(unscored.values()))
        if killed := [after for before, after in unscored.items() if not before.reason]:
            self._tell_of_giving_up(record.step, killed)
            self._write(record)
        return record

    def _edited(self, record: StepScores) -> list[str]:
        """The tasks that have a score, but not as their files are now."""
        stored = {(each.asked, each.version) for each in record.scores}
        if not (stored and self._run.evaluation.task_folder):
            return []
        return [task for task, now in self._versions.items() if task in dict(stored) and (task, now) not in stored]

    @functools.cached_property
    def _versions(self) -> dict[str, str]:
        """Of the tasks that can be loaded."""
        self._bring_data()
        wanted = self._run.evaluation
        job = Job(tasks=wanted.tasks, task_folder=wanted.task_folder, out=tempfile.mkdtemp(dir=self._programs.scratch))
        told = self._programs.harness(job, online=False)
        return {each.task: each.version for each in told if each.done and not each.failure}

    def _write(self, record: StepScores) -> None:
        """With the scores that another evaluation of this checkpoint has stored meanwhile."""
        stored = scored.record_of(self._folder, record.step)
        if stored and stored.checkpoint == record.checkpoint:
            ours = {(each.asked, each.version) for each in record.scores}
            for score in stored.scores:
                if (score.asked, score.version) not in ours:
                    record = _with_outcome(record, Progress(task=score.asked, scores=(score,)))
        write_whole(self._folder / scores.record_file(record.step), jsonform.dump(record))

    def _export_and_score(
        self, record: StepScores, tasks: Sequence[str], results: Path, *, is_retry: bool
    ) -> Iterator[Progress]:
        """A second try goes online, for a task that cannot use the cache, and takes one example at a time."""
        run, programs = self._run, self._programs
        size = 2 * run.model.total_params if run.model else 0
        drafts = self._drafts
        if 0 < size < min(_MOST_ON_DISK, shutil.disk_usage(programs.scratch).free / 4):
            drafts = programs.scratch / "export"
        try:
            self._bring_data()
            model = export.finished_export(run, record.step) or self._export(record.step, drafts / "model")
            earlier = (each for one in scored.records_under(task_inputs.programme_folder(run)) for each in one.scores)
            job = Job(
                tasks=tuple(tasks),
                task_folder=run.evaluation.task_folder,
                out=str(results),
                model=str(model),
                chat=record.chat,
                trust_code=run.trust_remote_code,
                batches=not is_retry,
                first_versions={each.asked: each.version for each in earlier if "@" not in each.task},
                limit=int(os.environ.get(task_inputs.REHEARSAL) or 0),
            )
            yield from programs.harness(job, online=is_retry)
        except ProgramError as error:
            yield from (Progress(task=task, failure=str(error)) for task in tasks)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)

    def _bring_data(self) -> None:
        """Without lm-eval it raises, before the export, which may take hours. So does a wrong name on demand."""
        self._programs.bring_harness()
        if self._has_data:
            return
        fetched, self._has_data = self._programs.restore(), True
        failed = self._programs.fetch(self._pod.jobset_uid) if not fetched or fetched.failures else []
        if self._on_demand and (unknown := [each.failure for each in failed if each.unknown]):
            raise exit_codes.ConfigError(". ".join(unknown))

    def _export(self, step: int, folder: Path) -> Path:
        pod, programs = self._pod, self._programs
        if not self._has_hub_files:
            files = stage_files(pod.run, "export", pod.facts(look_for_checkpoint=False))
            if failure := hub.prepare(files, programs.env, pod.run.user_env, programs.scratch / "hub", say):
                raise ProgramError(f"{failure.summary} {failure.advice}")
            self._has_hub_files = True
        try:
            list(programs.lines([__name__, str(step), str(folder)], programs.env))
        except ProgramError as error:
            raise ProgramError(f"its export failed: {error}") from error
        return folder

    def _tell_of_giving_up(self, step: int, failed: Sequence[Unscored]) -> None:
        """Once for each task."""
        given_up = [each for each in failed if each.tries == MOST_TRIES]
        others = (record for record in scored.records_in(self._folder) if record.step != step) if given_up else ()
        told = {each.asked for record in others for each in record.unscored if each.tries >= MOST_TRIES and each.reason}
        if new := [each for each in given_up if each.asked not in told]:
            detail = f"{', '.join(each.asked for each in new)}: {new[0].reason}"
            _alert(self._run, scores.NOT_SCORED, f"could not be scored at step {step}, in {MOST_TRIES} tries:", detail)


def _with_failures(record: StepScores, tasks: Iterable[str], reason: str) -> StepScores:
    """With one more try of each."""
    unscored = {each.asked: each for each in record.unscored}
    for task in tasks:
        tries = unscored[task].tries if task in unscored else 0
        unscored[task] = Unscored(asked=task, tries=tries + 1, reason=reason)
    return replace(record, unscored=tuple(unscored.values()))


def _with_outcome(record: StepScores, progress: Progress) -> StepScores:
    if progress.failure:
        return _with_failures(record, [progress.task], progress.failure)
    unscored = tuple(each for each in record.unscored if each.asked != progress.task)
    return replace(record, scores=record.scores + progress.scores, unscored=unscored)


def _add_to_curves(run: Run) -> None:
    with suppress(OSError, ValueError):
        records = scored.records_in(scored.folder_of(run))
        values = {record.step: {each.task: each.value for each in record.scores} for record in records if record.scores}
        add_scores(run, resume_point.store_of(run).ledger().experiment, values)


def _compare_with_reference(run: Run) -> None:
    """The webhook hears of it once, unless the run goes back to before that step and then falls behind again."""
    reference, file = run.evaluation.reference, scored.folder_of(run) / scores.STANDING_FILE
    if not reference:
        with suppress(OSError):
            file.unlink()
        return
    try:
        ours, theirs, alerted = scored.records_in(file.parent), evaluation_reference.reference_records(run), ""
        with suppress(FileNotFoundError, ValueError):
            before = jsonform.load(Standing, json.loads(file.read_bytes()))
            if before.reference == reference and before.alerted in {record.checkpoint for record in ours}:
                alerted = before.alerted
        periods = filter(None, (run.evaluation.every, run.checkpoint.keep_every))
        found = evaluation_reference.compare(ours, theirs, 1 + sum(run.own_steps // period for period in periods))
        standing = Standing(reference=reference, comparisons=tuple(found), alerted=alerted)
        if ours and not found:
            unlike = "it has no score at as many tokens, of the same task, metric, examples, shots and chat template"
            standing = replace(standing, problem=unlike if theirs else "it has no scores, or cannot be read")
        if standing.shortfalls and not alerted:
            first = standing.shortfalls[0]
            detail = "; ".join(str(each) for each in standing.shortfalls if each.step == first.step)
            if _alert(run, scores.BEHIND, f"is behind its reference at step {first.step}, at equal tokens:", detail):
                standing = replace(standing, alerted=first.checkpoint)
        if ours:
            write_whole(file, jsonform.dump(standing))
    except OSError as error:
        say(f"warning: the run is not compared with {reference}: {error}")


def _alert(run: Run, kind: str, what: str, detail: str) -> bool:
    """Whether there is no more to do. A message that was not accepted can be sent again later."""
    say(f"warning: {run.name} {what} {detail}")
    url, where = os.environ.get(WEBHOOK, "").strip(), shlex.quote(run.artifacts.folder)
    command = f"report {where}" if run.embedded else f"report {run.name} -n {run.namespace}"
    error = url and Webhook(url).post(Alert(run=run.name, kind=kind, what=what, detail=detail, next_command=command))
    if error:
        say(f"warning: the webhook did not accept the {kind} message ({error.reason})")
    return not (error and error.temporary)


def _export_step(step: str, folder: str) -> int:
    """In a process of its own, so that its output can be kept and a hang can be ended."""
    pod = Pod.from_env(os.environ)
    run = replace(pod.run, export=Export(folder=folder, merge=pod.run.trains_adapter, step=int(step)))
    return export.run_export(run, (), pod.facts())


if __name__ == "__main__":
    sys.exit(_export_step(*sys.argv[1:]))
