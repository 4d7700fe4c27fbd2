"""Which checkpoints are scored, and what a failure, a kill or a rollback does. lm-eval and the export are made up."""

import os
import shutil
import signal
from dataclasses import replace

import pytest

from pilothouse_pod.checkpoints import scored
from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.log_lines import incidents_in
from pilothouse_pod.records.scores import MOST_TRIES, Score
from pilothouse_pod.spec.run import Artifacts, Evaluation
from pilothouse_pod.stages import evaluation
from pilothouse_pod.stages.evaluation_harness import Progress
from pilothouse_pod.stages.evaluation_programs import ProgramError, Programs
from support.checkpoint_folders import Trained
from support.made_scores import write_like
from support.pods import pod_of
from support.webhooks import Hook


class Scored(Trained):
    """`during(step, task)` is called as each task is scored, and with no task for the export."""

    def __init__(self, folder, patch, **evaluated):
        super().__init__(folder / "checkpoints", keep_every=evaluated.pop("keep_every", 0))
        wanted = Evaluation(**{"tasks": ("a", "b"), "every": 20} | evaluated)
        self.run = replace(self.run, evaluation=wanted, artifacts=Artifacts(folder=str(folder)))
        self.root, self.calls, self.during = folder, [], lambda step, task: None
        patch.setattr(signal, "signal", lambda *_: None)
        patch.setattr(evaluation._Evaluator, "_bring_data", lambda _: None)
        patch.setattr(evaluation._Evaluator, "_export", lambda _, step, folder: self._export(step, folder))
        patch.setattr(Programs, "harness", lambda _, job, online: self._harness(job))

    def _export(self, step, folder):
        folder.mkdir(parents=True)
        self.step = step
        self.during(step, "")
        return folder

    def _harness(self, job):
        for task in job.tasks:
            yield Progress(task=task, done=False)
            self.calls.append((self.step, task))
            failure = self.during(self.step, task) or ""
            score = Score(task=task, asked=task, value=0.4, error=0.01, higher_is_better=True, examples=1000)
            yield Progress(task=task, failure=failure, scores=() if failure else (score,))

    def evaluate(self, *arguments):
        return evaluation.run_evaluation(replace(pod_of(), run=self.run, scratch=self.root), arguments)

    @property
    def due(self):
        return scored.waiting_steps(self.run)

    @property
    def scores(self):
        records = scored.records_in(scored.folder_of(self.run))
        return {record.step: "".join(sorted(each.task for each in record.scores)) for record in records}


@pytest.fixture
def made(tmp_path, monkeypatch):
    return lambda **evaluated: Scored(tmp_path, monkeypatch, **evaluated)


def test_milestones_the_first_after_each_multiple_and_the_end_are_due(made):
    run = made(every=25, keep_every=60)
    run.run = replace(run.run, steps=95)
    run.save(10, 20, 30, 40, 50, 60, 70, 80, 90, 95).save(100, files=3)
    assert run.due == [30, 50, 60, 80, 95]


def test_pruning_waits_for_a_backlog_which_is_scored_oldest_first_with_what_falls_due_meanwhile(made):
    run = made().save(*range(10, 80, 10))
    assert run.steps == [20, 40, 60, 70]
    run.during = lambda step, task: (step, task) == (20, "a") and run.save(80) and None
    assert run.evaluate() == 0
    assert run.calls == [(step, task) for step in (20, 40, 60, 80) for task in "ab"]
    assert (run.save(90).steps, run.due) == ([80, 90], [])
    assert not list(run.root.glob("evaluation/scratch*"))
    assert run.evaluate() == 0 and len(run.calls) == 8


def not_scored(run):
    log = "".join(f"[pilothouse] {line}\n" for line in run.said).encode()
    return [each.step for each in incidents_in(log) if each.kind == "not_scored"]


def test_no_checkpoint_that_waits_is_lost_and_each_doubling_of_the_backlog_is_one_incident(made):
    run = made().save(*range(10, 350, 10))
    assert run.due == list(range(20, 350, 20))
    assert not_scored(run) == [160, 320]


def test_a_full_volume_comes_before_a_score(made, monkeypatch):
    run = made().save(10, 20, 30, 40)
    assert run.steps == [20, 30, 40]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(100, 100, 0))
    assert (run.save(50).steps, not_scored(run)) == ([40, 50], [20])


def test_a_bad_checkpoint_and_a_bad_task_block_nothing_and_are_given_up_with_one_alert_for_each_task(made, monkeypatch):
    def during(step, task):
        if step == 20:
            raise ProgramError("damaged")
        return "no data" if task == "a" else ""

    run = made().save(20, 40, 60)
    run.during = during
    with Hook() as hook:
        monkeypatch.setenv("PILOTHOUSE_WEBHOOK_URL", hook.url)
        assert [run.evaluate() for _ in range(MOST_TRIES + 1)] == [1] * MOST_TRIES + [0]
    assert (run.scores, run.due, hook.kinds) == ({20: "", 40: "b", 60: "b"}, [], ["not_scored"])
    assert (run.calls.count((40, "a")), run.calls.count((40, "b"))) == (MOST_TRIES, 1)
    run.during = lambda *_: ""
    assert (run.evaluate("--on-demand"), run.scores) == (0, dict.fromkeys((20, 40, 60), "ab"))


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(("victim", "left"), [("a", "b"), ("", "")])
@pytest.mark.parametrize("later", [(), (40,)])
def test_what_kills_the_pod_is_given_up_with_an_alert_and_blocks_nothing(made, monkeypatch, victim, left, later):
    run = made().save(20, *later)
    run.during = lambda step, task: (step, task) == (20, victim) and os._exit(9)
    codes = []
    for _ in range(MOST_TRIES):
        child = os.fork()
        if not child:
            try:
                os._exit(run.evaluate())
            finally:
                os._exit(99)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    assert (codes, run.due) == ([9] * MOST_TRIES, [20, *later])
    with Hook() as hook:
        monkeypatch.setenv("PILOTHOUSE_WEBHOOK_URL", hook.url)
        run.evaluate()
        run.evaluate()
    assert (run.scores, run.due, hook.kinds) == ({20: left} | dict.fromkeys(later, "ab"), [], ["not_scored"])
    assert all(each.reason for each in scored.record_of(run.root / "evaluation", 20).unscored)
    assert not list(run.root.glob("evaluation/scratch*"))


def test_a_stop_costs_no_try_and_keeps_what_was_scored(made):
    run = made().save(20)
    run.during = lambda step, task: task == "b" and exit(exit_codes.INTERRUPTED)
    for _ in range(MOST_TRIES):
        with pytest.raises(SystemExit):
            run.evaluate()
    assert (run.scores, run.due) == ({20: "a"}, [20])


def test_a_task_that_is_added_later_is_scored_where_a_checkpoint_is_left(made):
    run = made().save(20, 40)
    run.evaluate()
    run.save(50).run = replace(run.run, evaluation=replace(run.run.evaluation, tasks=("a", "b", "c")))
    run.evaluate()
    assert run.scores == {20: "ab", 40: "abc"}


def test_two_evaluations_of_one_checkpoint_keep_each_others_scores(made):
    def during(step, task):
        if task == "c":
            run.run = replace(run.run, evaluation=Evaluation(tasks=("a", "b"), every=20))
            run.evaluate()

    run = made(tasks=("c",)).save(20)
    run.during = during
    run.evaluate("--step=20")
    assert run.scores == {20: "abc"}


def test_a_rollback_withdraws_the_later_scores_and_their_steps_are_scored_anew(made):
    run = made().save(20, 30, 40)
    run.evaluate()
    run.begin(step=30)
    assert run.scores == {20: "ab"}
    assert run.save(40).due == [40]
    assert len(list(run.root.glob("evaluation/withdrawn/*/step-40.json"))) == 1


@pytest.mark.parametrize("saves_again", [False, True])
def test_a_score_that_a_rollback_overtakes_does_not_pass_for_the_new_checkpoint(made, saves_again):
    def during(step, task):
        if (step, task) == (40, "a"):
            run.begin(step=30)
            run.save(*[40] * saves_again)

    run = made().save(20, 30, 40)
    run.during = during
    run.evaluate()
    assert (run.scores, run.due) == ({20: "ab"}, [40] * saves_again)


def test_another_save_of_a_step_is_due_even_if_its_score_was_not_withdrawn(made):
    run = made().save(20)
    run.evaluate()
    run.tell(JournalEntry("saving", 20))
    assert run.save(20).due == [20]


def test_on_demand_takes_the_newest_too_or_only_the_step_that_is_named(made):
    run = made().save(20, 30, 35)
    assert (run.evaluate("--step=30"), run.scores) == (0, {30: "ab"})
    assert run.evaluate("--step=31") == exit_codes.FATAL
    assert (run.evaluate("--on-demand"), list(run.scores)) == (0, [20, 30, 35])


def test_falling_behind_is_sent_once_and_again_only_if_the_webhook_was_down(made, tmp_path, monkeypatch):
    run = made(reference=str(tmp_path / "better"))
    run.run = replace(run.run, global_batch_size=2, sequence_length=8)
    run.begin()
    run.save(20, 40).evaluate()
    write_like(tmp_path / "better", scored.records_in(tmp_path / "evaluation"), lambda score: 0.6)
    answers = iter([503, 200, 200])
    with Hook(lambda _: next(answers)) as hook:
        monkeypatch.setenv("PILOTHOUSE_WEBHOOK_URL", hook.url)
        run.evaluate()
        assert not hook.kinds
        run.evaluate()
        run.save(60).evaluate()
    assert hook.kinds == ["behind_reference"]
