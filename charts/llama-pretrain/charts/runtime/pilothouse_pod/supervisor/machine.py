"""The supervisor's decisions: events in, actions out. It reads no clock and touches nothing."""

import dataclasses
import enum
import math
import operator
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.artifact_format import FATAL, FAULT, PEER_FAILED, UNKNOWN, Exit, Failure
from pilothouse_pod.records.checkpoint_records import Reading
from pilothouse_pod.records.log_lines import CHANGE, CHANGE_REFUSED, Incident, profiling_line
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.supervisor import events, messages, verdict
from pilothouse_pod.supervisor.checks.folder_lock import DISPLACED
from pilothouse_pod.supervisor.events import Action, Log, Send, Signal
from pilothouse_pod.supervisor.monitors.monitor import Finding, Monitor, MonitorEvent, Note, SharedProgress
from pilothouse_pod.supervisor.monitors.new_plugin import NewPluginMonitor
from pilothouse_pod.supervisor.monitors.observer import Observation, OutputErrors
from pilothouse_pod.supervisor.monitors.saves import SaveMonitor
from pilothouse_pod.supervisor.monitors.slowness import PaceMonitor
from pilothouse_pod.supervisor.monitors.spikes import SpikeMonitor
from pilothouse_pod.supervisor.monitors.watchdog import HangMonitor
from pilothouse_pod.telemetry import matching, signatures
from pilothouse_pod.telemetry.failures import located

# To add a monitor, write its class and list it here.
MONITORS: tuple[Callable[[Pod, float], Monitor], ...] = (
    HangMonitor,
    SaveMonitor,
    SpikeMonitor,
    PaceMonitor,
    NewPluginMonitor,
)


SIBLING_GRACE_S = 1  # for the ranks that torchrun is closing because one of them died
CRASH_GRACE_S = 6  # for a rank to exit after an uncaught error, and for torchrun to say so
OWN_CAUSE_WAIT_S = 5  # a peer failed only because another pod did: time for our torchrun to show if that was us
PEER_CAUSE_WAIT_S = 15  # we failed only because a peer did: time for that peer to name the cause
SETTLE_S = 0.5  # of silence, after which no more reports of failures are expected
SETTLE_LIMIT_S = 3
IDLE_STOP_S = 3  # for a trainer of ours that has nothing to save
STRAGGLER_S = 20  # for our ranks to stop, once another pod's have
GOOD_STEPS = 10  # after which a run has shown that its settings can work
MAX_READINGS = 500  # that fit in a message


class Phase(enum.Enum):
    PREPARING = "the checks run"
    TRAINING = "the launcher runs"
    STOPPING = "the launcher has time to save and stop"
    ENDING = "its processes are killed and its output is searched for errors"
    SETTLING = "other pods may yet name the cause"
    LEAVING = "goodbyes are said"
    DONE = "the exit is known"


TRANSITIONS = {
    Phase.PREPARING: (Phase.TRAINING, Phase.SETTLING),
    Phase.TRAINING: (Phase.STOPPING, Phase.ENDING, Phase.SETTLING),
    Phase.STOPPING: (Phase.ENDING, Phase.SETTLING),
    Phase.ENDING: (Phase.SETTLING,),
    Phase.SETTLING: (Phase.LEAVING,),
    Phase.LEAVING: (Phase.DONE,),
}
RUNNING = (Phase.TRAINING, Phase.STOPPING)
Actions = Iterator[Action]


class Machine:
    def __init__(
        self, pod: Pod, now: events.Now, monitors: Sequence[Callable[[Pod, float], Monitor]] = MONITORS
    ) -> None:
        self.phase = Phase.PREPARING
        self.progress = SharedProgress(pod.run)
        self.exit: Exit | None = None
        self._pod, self._run, self._now = pod, pod.run, now
        self._built_in = engine_of(pod.run).built_in
        self._monitors = [make(pod, now.monotonic) for make in monitors]
        self._reports = verdict.FailureReports()
        self._check = events.Checking("environment", pod.run.resilience.startup_timeout_s)
        self._deadline = now.monotonic + self._check.allowed_s  # of the check, and later of the stop
        self._started_at = now.monotonic
        self._stop_requested = self._launcher_signalled = False
        self._code: int | None = None  # the launcher's
        self._resumed_at = 0  # the step
        self._must_restart = False  # even after the last step, as new values may have more
        self._closing: frozenset[int] = frozenset()  # ranks that torchrun is closing
        self._close_by = self._crashed_by = math.inf  # when those, and a rank that raised, should be gone

    @property
    def tick_s(self) -> float:
        """How soon it wants the next tick."""
        healthy = self.phase is Phase.TRAINING and min(self._close_by, self._crashed_by) == math.inf
        if (healthy or self.phase is Phase.PREPARING) and not self._reports.failures:
            return 0.5
        return 0.05

    def handle(self, event: events.Event, now: events.Now) -> list[Action]:
        self._now = now
        if self.phase is Phase.DONE:
            return []
        # After its goodbye, a pod that has failed may still learn a better cause. Nothing else changes its exit.
        may_be_cause = isinstance(event, messages.Failed | messages.Lost) and self._reports.failures
        if self.phase is Phase.LEAVING and not (may_be_cause or event == events.Left()):
            return []
        return list(self._react(event))

    def _enter(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self.phase], (self.phase, phase)
        self.phase = phase

    def _react(self, event: events.Event) -> Actions:
        now, phase = self._now, self.phase
        match event:
            case events.Tick():
                yield from self._tick()
            case events.Checking() if phase is Phase.PREPARING:
                self._check, self._deadline = event, now.monotonic + event.allowed_s
            case events.PreflightDone(failure, finished, resume_point) if phase is Phase.PREPARING:
                self._resumed_at = resume_point.step
                yield from self._pass_to_monitors([resume_point])
                yield from self._prepared(failure, finished)
            case events.Displaced(failure) if phase in RUNNING:
                yield from self._fail(failure)
            case events.NotLaunched(error):
                yield from self._fail(verdict.launcher_missing(error))
                self._enter(Phase.SETTLING)
            case Observation():
                yield from self._observed(event)
            case events.Signalled(number) if number in (signal.SIGUSR1, signal.SIGUSR2):
                if phase in RUNNING:
                    yield Signal(number)
            case events.Signalled(number):
                yield Log(f"received {signal.Signals(number).name}")
                yield from self._stop()
            case events.Changed():
                yield from self._changed(event)
            case events.Ranks(pids) if phase is Phase.STOPPING:
                yield from self._pass_sigterm(pids)
            case events.Exited(code, left) if phase in RUNNING:
                yield from self._exited(code, left)
            case OutputErrors() if phase is Phase.ENDING:
                yield from self._abort(event)
            case events.Ended(errors):
                yield from self._report_exit(errors)
                self._enter(Phase.SETTLING)
            case events.Left():
                finished = self.progress.finished and not self._must_restart
                self.exit = self._reports.exit(self._pod, self._code, finished, now.unix)
                yield from self._pass_to_monitors([self.exit])
                self._enter(Phase.DONE)
            case messages.Progressed(note):
                if note[0] == "profiling" and self._pod.index == 0:  # a report reads only the first and last pod's log
                    yield Log(profiling_line(note[1] or 0, note[2] or 0))
                yield from self._note(note)
            case messages.Measured(readings):
                yield from self._pass_to_monitors(readings)
            case messages.Failed(failure, code):
                self._reports.add(failure, code, now.monotonic)
                yield from self._fail_if_everywhere(failure)
            case messages.Lost(pod, node, at):
                self._reports.add(verdict.peer_lost(pod, node, at or now.unix), exit_codes.FAULT, now.monotonic)
            case messages.Stopping(pod) if not self._stop_requested:
                yield Log(f"pod {pod} was told to stop")
                yield from self._stop(tell_peers=False)
            case messages.Goodbye() if phase is Phase.STOPPING and self._built_in:
                # Our trainers' ranks leave together. If that pod's are gone, ours have saved or never will.
                self._deadline = min(self._deadline, now.monotonic + STRAGGLER_S)

    # Time.

    def _tick(self) -> Actions:
        now, reports = self._now.monotonic, self._reports
        if self.phase is Phase.PREPARING:
            if reports.failures or reports.interrupted:
                self._enter(Phase.SETTLING)
            elif now > self._deadline:
                yield from self._prepared(verdict.preparation_hung(self._check.name, self._check.allowed_s))
        elif self.phase in RUNNING:
            yield from self._watch()
        if self.phase is Phase.SETTLING and now >= self._settled_at():
            self._enter(Phase.LEAVING)
            yield events.Leave()

    def _watch(self) -> Actions:
        now, reports = self._now.monotonic, self._reports
        if now > self._close_by:
            # With a save-on-SIGTERM handler they would wait for the dead rank until torchrun's long timeout.
            yield Signal(signal.SIGKILL, self._closing)
            self._closing, self._close_by = frozenset(), math.inf
        crashed = now > self._crashed_by
        if self.phase is Phase.TRAINING and not crashed:
            yield from self._ask_monitors(lambda monitor: monitor.findings(now, self._now.connected))
        waited_for_cause = reports.failures and now > reports.failed_at + OWN_CAUSE_WAIT_S
        if crashed or reports.explained_at or waited_for_cause or now > self._deadline:
            if not crashed:
                self._crashed_by = math.inf
            self._enter(Phase.ENDING)
            yield events.CollectErrors()

    def _settled_at(self) -> float:
        """Do not exit ahead of the pod that knows the cause: the Job acts on the first exit that it sees."""
        reports = self._reports
        if not reports.failures or reports.interrupted or self._pod.stage.nodes == 1:
            return 0
        if not reports.explained_at:
            return reports.failed_at + PEER_CAUSE_WAIT_S
        if not self._now.connected:
            return 0
        return min(reports.latest_at + SETTLE_S, reports.explained_at + SETTLE_LIMIT_S)

    # From the checks to the launcher's end.

    def _prepared(self, failure: Failure | None, finished: bool = False) -> Actions:
        if failure:
            yield from self._fail(failure)
        if finished or self._reports.failures or self._reports.interrupted:
            self._enter(Phase.SETTLING)
            return
        self._enter(Phase.TRAINING)
        self._deadline = math.inf
        yield from self._note(("alive", None, None))
        yield from (events.Launch(), events.Publish())

    def _observed(self, seen: Observation) -> Actions:
        now = self._now.monotonic
        for note in seen.notes:
            yield from self._note(note)
            yield Send(messages.Progressed(note))
        yield from self._pass_to_monitors(seen.news)
        readings = tuple(each for each in seen.news if isinstance(each, Reading))[-MAX_READINGS:]
        if readings and self._pod.index and self._pod.is_last:
            yield Send(messages.Measured(readings))
        if seen.wants_restart:  # a rank may have been signalled directly, or tests a resume
            yield from self._stop(forward=False)
        if self.phase not in RUNNING:
            return
        if seen.recovered and not self._built_in:  # the user's script may try again, or tidy up
            self._crashed_by = math.inf
        elif seen.rank_crashed and self._run.check_masked_failure:
            self._crashed_by = min(self._crashed_by, now + CRASH_GRACE_S)
        if seen.closing and not self._launcher_signalled:
            self._closing |= seen.closing
            self._close_by = min(self._close_by, now + SIBLING_GRACE_S)

    def _note(self, note: Note) -> Actions:
        self.progress.note(self._now.monotonic, *note)
        if note[0] in ("saving", "saved") and self._pod.is_last and (self._run.tensorboard or self._run.wandb.project):
            yield events.Publish()  # no later attempt logs the steps before it again
        yield from self._ask_monitors(lambda monitor: monitor.note(self._now.monotonic, *note))

    def _pass_to_monitors(self, news: Iterable[MonitorEvent]) -> Actions:
        """Only pod 0's monitors are given news."""
        if self._pod.index != 0:
            return
        for each in news:
            yield from self._ask_monitors(operator.methodcaller("on_event", each))

    def _ask_monitors(self, ask: Callable[[Monitor], Iterable[Finding] | None]) -> Actions:
        for monitor in list(self._monitors):
            try:
                findings = list(ask(monitor) or ())
            except Exception as error:
                self._monitors.remove(monitor)
                findings = [f"{type(monitor).__name__} failed, and is off for this attempt: {error!r}"]
            for finding in findings:
                if isinstance(finding, str):
                    yield Log(f"warning: {finding}")
                elif isinstance(finding, Incident):
                    yield Log(str(finding))
                elif isinstance(finding, JournalEntry):
                    yield events.Journal(finding)
                elif not self._reports.failures:
                    yield from self._fail(finding)

    def _changed(self, change: events.Changed) -> Actions:
        step = self.progress.last_step or self._resumed_at
        if change.refusal:
            text = f"the run goes on with the values that it had: {change.refusal}"
            yield Log(str(Incident(CHANGE_REFUSED, step, text)))
        elif not self._stop_requested:
            text = "the run has new values, so it saves and starts again on the same nodes"
            yield Log(str(Incident(CHANGE, step, text)))
        if change.goes_back or not change.refusal:
            self._must_restart = True
            yield from self._stop()

    def _stop(self, *, forward: bool = True, tell_peers: bool = True) -> Actions:
        if self._stop_requested:
            return
        self._stop_requested = True
        self._reports.interrupt()
        if tell_peers and self._reports.interrupted:
            yield Send(messages.Stopping(self._pod.name))
        if self.phase is Phase.TRAINING:
            self._enter(Phase.STOPPING)
            self._deadline = self._now.monotonic + self._time_to_stop()
            if forward:
                yield events.FindRanks()
            yield events.Publish()

    def _is_idle(self) -> bool:
        """Before the first step there is nothing to save. A middle pod that is cut off cannot know, and so waits."""
        sees_steps = self._now.connected or self._pod.index == 0
        return sees_steps and not (self.progress.stepped or self._run.log_interval > 1)

    def _time_to_stop(self) -> float:
        return IDLE_STOP_S if self._is_idle() and self._built_in else self._run.resilience.shutdown_s

    def _pass_sigterm(self, ranks: frozenset[int]) -> Actions:
        allowed = round(self._deadline - self._now.monotonic)
        if ranks and self._run.checkpoint.folder and not self._is_idle():
            # torchrun would signal their helpers too, a checkpoint writer among them, and an older one gives only 30 s.
            yield Log(f"passing SIGTERM to the ranks, which have {allowed} s to save and stop")
            yield Signal(signal.SIGTERM, ranks)
        else:
            self._launcher_signalled = True
            yield Log(f"passing SIGTERM to the launcher, which has {allowed} s to stop")
            yield Signal(signal.SIGTERM)

    def _exited(self, code: int, left: int) -> Actions:
        self._code = code
        if self._launcher_signalled and left:
            return  # a plain shell script dies of SIGTERM at once, while its children are still saving
        if code == 0 and left:
            yield Log(f"warning: ending {left} processes that the launcher left in the background")
        self._enter(Phase.ENDING)
        yield events.End()

    def _abort(self, errors: OutputErrors) -> Actions:
        reports = self._reports
        if self._crashed_by < math.inf:
            yield Log("a rank raised an error, and the launcher has not ended; checks.maskedFailure=false allows that")
            yield from self._fail(errors.failure or verdict.unexplained(exit_codes.FAULT))
        if errors.while_running and not reports.interrupted:
            yield from self._fail(errors.while_running)
        elif self._crashed_by == math.inf and errors.failure and reports.have_seen(errors.failure):
            yield from self._fail(errors.failure)  # so that the node which reported it first is not blamed
        why = "the run has failed" if reports.failures else "its time to stop has run out"
        yield Log(f"ending the launcher: {why}")
        yield events.Publish()
        # A user's script gets SIGTERM first, for its trap, unless that could save into another attempt's folder.
        at_once = self._built_in or reports.include(DISPLACED)
        yield events.End(keep_stacks=reports.hung, warning_s=0 if at_once else 2)

    def _report_exit(self, errors: OutputErrors) -> Actions:
        run, code, reports = self._run, self._code, self._reports
        masked = code == 0 and run.check_masked_failure and errors.crashed
        if masked:
            yield Log("the launcher exited 0 after training had crashed; checks.maskedFailure=false allows that")
        if code is not None and (code or masked) and not reports.interrupted:
            failure = errors.failure or verdict.unexplained(code)
            if code == exit_codes.FATAL:  # a launcher's way to say that a restart cannot help
                failure = dataclasses.replace(failure, kind=FATAL)
            yield from self._fail(failure, code, unanimous=errors.unanimous)
        early = run.check_early_stop and self.progress.stopped and not self.progress.finished
        if early and code == 0 and not (reports.failures or reports.interrupted):
            yield from self._fail(verdict.stopped_early(self.progress.last_step, run.steps), code)

    def _fail_if_everywhere(self, failure: Failure, unanimous: bool = False) -> Actions:
        """An error on every rank at start-up is fatal. A majority of pods is enough: the slower ones get ended."""
        nodes, reports = self._pod.stage.nodes, self._reports
        everywhere = unanimous if nodes == 1 else 2 * reports.pods_with(failure) > nodes
        # This trainer may print steps in a form that we cannot read, so the time counts too.
        starting = self._now.monotonic - self._started_at < self._run.resilience.startup_timeout_s
        if everywhere and starting and self._pod.index == 0 and not (self.progress.stepped or self._has_worked()):
            lasting = matching.on_every_rank(failure)
            if lasting and not reports.include(signatures.EVERY_RANK.cause):
                yield from self._fail(lasting)

    def _has_worked(self) -> bool:
        """Whether this release has trained well, and may restart. If the error stays, the lack of progress ends it."""
        earlier = self._pod.past.progress
        has_trained = (self.progress.last_step or 0) > GOOD_STEPS or (earlier and earlier.advanced)
        can_go_back = self._pod.past.tries_plugin
        return bool(self._run.resilience.max_restarts and (has_trained or can_go_back))

    def _fail(self, failure: Failure, launcher_code: int | None = None, *, unanimous: bool = False) -> Actions:
        by_place = failure.cause in matching.BY_PLACE and matching.lasts(failure.evidence)
        if by_place and self.progress.stepped and launcher_code != exit_codes.FATAL:
            failure = dataclasses.replace(failure, kind=UNKNOWN)  # this pod prints no steps, and took it for start-up
        if failure.cause == "gpu_out_of_memory" and self.progress.saving and self._run.checkpoint.async_save:
            failure = dataclasses.replace(failure, kind=FAULT)  # a blocking save needs less, and the run falls back
        if self.phase is Phase.PREPARING or not self._pod.stage.trains or self._run.dry_run:
            failure = verdict.unless_hopeless(failure, self._pod)
        elif failure.cause in signatures.FATAL_AT_FIRST and launcher_code != exit_codes.FATAL and self._has_worked():
            failure = dataclasses.replace(failure, kind=UNKNOWN if failure.kind == UNKNOWN else FAULT)
        failure = dataclasses.replace(failure, at=failure.at or self._now.unix, evidence=failure.evidence[:1000])
        failure = located(failure, self._pod.name, self._pod.node)
        code = verdict.exit_code(failure, launcher_code)
        self._reports.add(failure, code, self._now.monotonic)
        # Once a failure is known, thousands of pods need not each report that they failed because of a peer.
        if failure.kind != PEER_FAILED or len(self._reports.failures) == 1:
            yield Send(messages.Failed(failure, code))
        yield from self._fail_if_everywhere(failure, unanimous)
        yield events.Publish()
