"""The container's command. It wraps whatever launcher was given with logs, signals, a watchdog and a true exit code.

Threads read the launcher's output, the peers and the bucket; all decisions are made in the main thread, from events.
"""

import contextlib
import dataclasses
import os
import queue
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pilothouse_pod.artifacts.pod_log import PodLog
from pilothouse_pod.artifacts.publisher import Publisher
from pilothouse_pod.artifacts.records import Records
from pilothouse_pod.checks.preparation import Preparation
from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.command import Command
from pilothouse_pod.engines.overrides import fill_variables
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats import exit_codes, jsonform
from pilothouse_pod.formats.artifact_format import ECHO, FATAL, FAULT, Exit, Failure, StartId
from pilothouse_pod.formats.redaction import Redactor
from pilothouse_pod.logs.failures import located
from pilothouse_pod.monitors.observer import Observation, Observer
from pilothouse_pod.monitors.watchdog import Watchdog
from pilothouse_pod.node import processes, stacks
from pilothouse_pod.node.environment import launcher_env
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.supervisor import peers, verdict

SIBLING_GRACE_S = 1  # for the ranks that torchrun is closing because one of them died
CRASH_GRACE_S = 6  # for a rank to exit after an uncaught error, and for torchrun to say so
ECHO_GRACE_S = 5  # a peer saw only an echo: time for our own torchrun to say whether the cause is here
ECHO_WAIT_S = 15  # we saw only an echo: time for a peer to name the cause
SETTLE_S = 0.5  # for the other pods' verdicts to arrive
_NEVER = float("inf")


class Supervisor:
    def __init__(self, pod: Pod) -> None:
        self.pod, self.run = pod, pod.run
        self.started_at = time.time()
        self.arguments = fill_variables(pod.run.arguments, os.environ)
        self.artifacts = os.environ.get("ARTIFACT_DIR", "")
        if not os.path.isabs(self.artifacts) or os.path.normpath(self.artifacts) in ("/", "//"):
            self.artifacts = ""
        redactor = Redactor(os.environ, self.arguments, pod.run.secret_env)
        self.log = PodLog(redactor, pod.scratch / "log" if self.artifacts else None)
        self.records = Records(pod, redactor, self.started_at)
        self.events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.peers = peers.Peers(pod.job_uid, pod.name, pod.node, lambda message: self._post(self._heard, message))
        self.verdicts = verdict.Verdicts()
        self.observer = Observer(self.records)
        self.watchdog = Watchdog(pod.run, time.monotonic())
        self.launcher: processes.Launcher | None = None
        self.stop_by = _NEVER  # when the launcher's time to stop runs out
        self.launcher_signalled = False
        self.closing: set[int] = set()  # ranks that torchrun is closing
        self.close_by = _NEVER
        self.crashed_by = _NEVER  # when a rank that raised should be gone

    def supervise(self) -> int:
        pod, run = self.pod, self.run
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda received, _: self._post(self._signalled, received))
        signal.signal(signal.SIGCHLD, lambda *_: self.events.put(lambda: None))
        pod.output.mkdir(parents=True, exist_ok=True)
        self.log.say(f"pod {pod.index + 1} of {pod.stage.nodes} in stage {pod.stage.name}, on node {pod.node}")
        for notice in run.notices if pod.index == 0 else ():
            self.log.say(f"notice: {notice}")
        self._connect()

        if pod.stage.trains:
            command = trainer_command(run, self.arguments, pod.site(look_for_checkpoint=False))
            argv = ["bash", os.environ["PILOTHOUSE_LAUNCHER"], *self.arguments]
        else:
            command, argv = Command(argv=()), [sys.executable, str(pod.runtime), "stage", *self.arguments]
        preparation = Preparation(pod, command, launcher_env(pod, os.environ, command.env, self.log.say), self.log.say)
        self.records.describe(argv, command.argv, preparation.env)
        publisher = self._publisher()

        code = None
        if self._prepare(preparation) and not preparation.finished:
            if pod.stage.trains:  # now that the checkpoints and the data have been looked at
                command = trainer_command(run, self.arguments, pod.site())
            self.records.describe(argv, command.argv, preparation.env)
            code = self._train(argv, preparation.env)
        self._settle()
        self.peers.leave()

        ended = self.verdicts.exit(pod, code, self.watchdog.finished)
        if (mark := preparation.attempt_mark) and ended.outcome != "failed":
            self._in_thread(lambda: _remove(mark)).join(10)
        self._finish(ended, publisher)
        return ended.code

    # The phases of a pod's life.

    def _connect(self) -> None:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]) + 1
        if self.pod.index:
            self.peers.join(host, port)
        elif self.pod.stage.nodes > 1:
            try:
                self.peers.host(host if self.run.embedded else "", port)
            except OSError as error:
                self.log.say(f"warning: cannot listen on port {port}, so each pod will judge failures alone: {error}")

    def _publisher(self) -> Publisher | None:
        if not self.artifacts:
            self.log.say("there is no artifact folder (ARTIFACT_DIR), so this log is kept only as long as the pod")
            return None
        pod = self.pod
        job, uid = (re.sub(r"\W", "", text)[:8] for text in (pod.job_uid, pod.uid))
        start = StartId(self.started_at, pod.stage.name, pod.index, job, uid)
        self.log.say(f"artifacts: {self.run.artifacts.url or self.artifacts}/{start.folder}")
        publisher = Publisher(Path(self.artifacts), start, self.log, pod.output, self.records.files)
        publisher.start(self.run.artifacts.publish_every_s)
        return publisher

    def _prepare(self, preparation: Preparation) -> bool:
        """Returns whether to go on."""
        results: list[Failure | None] = []

        def prepare() -> None:
            try:
                result = preparation.run()
            except Exception as error:  # a thread's error would otherwise leave the pod waiting
                result = Failure(
                    cause="preparation_failed", kind=FAULT, summary="Start-up failed.", evidence=repr(error)
                )
            self._post(results.append, result)

        self._in_thread(prepare)
        while not (results or self.verdicts.failures or self.verdicts.interrupted):
            self._pump(1)
        if results and results[0]:
            self._fail(results[0], None)
        return not (self.verdicts.failures or self.verdicts.interrupted)

    def _train(self, argv: list[str], env: dict[str, str]) -> int | None:
        """Run the launcher to its end. Returns its exit code, or None if we ended it."""
        try:
            launcher = self.launcher = processes.Launcher(argv, env)
        except (OSError, ValueError) as error:
            summary = "The launcher could not be started."
            self._fail(Failure(cause="launcher_missing", kind=FATAL, summary=summary, evidence=str(error)), None)
            return None
        self.watchdog.note(time.monotonic(), "alive")
        reader = self._in_thread(lambda: self._read(launcher.output))
        while True:
            self._pump(
                0.1 if min(self.stop_by, self.close_by, self.crashed_by) < _NEVER or self.verdicts.failures else 0.5
            )
            # A launcher that is a plain shell script dies of SIGTERM at once, while its children are still saving.
            if (code := launcher.poll()) is not None and not (self.launcher_signalled and processes.descendants()):
                reader.join(0.5)
                if code == 0 and (left := processes.descendants()):
                    self.log.say(f"warning: ending {len(left)} processes that the launcher left in the background")
                break
            if self._must_end():
                self._abort(launcher)
                break
        launcher.kill_all()
        reader.join(10)
        self._pump(0)
        if masked := code == 0 and self.run.check_masked_failure and self.observer.crashed(self.watchdog.finished):
            self.log.say("the launcher exited 0 after training had crashed; checks.maskedFailure=false allows that")
        if code is not None and (code or masked) and not self.verdicts.interrupted:
            failure = self.observer.failure() or verdict.unexplained(code)
            if code == exit_codes.FATAL:  # a launcher's way to say that a restart cannot help
                failure = dataclasses.replace(failure, kind=FATAL)
            self._fail(failure, code)
        early = self.run.check_early_stop and self.watchdog.stopped and not self.watchdog.finished
        if early and code == 0 and not (self.verdicts.failures or self.verdicts.interrupted):
            self._fail(verdict.stopped_early(self.watchdog.last_step, self.run.steps), code)
        return code

    def _must_end(self) -> bool:
        now, verdicts = time.monotonic(), self.verdicts
        if now > self.close_by:
            # With a save-on-SIGTERM handler they would wait for the dead rank until torchrun's long timeout.
            processes.kill(self.closing & processes.descendants())
            self.closing, self.close_by = set(), _NEVER
        if now > self.crashed_by:
            self.log.say(
                "a rank raised an error, and the launcher has not ended; checks.maskedFailure=false allows that"
            )
            self._fail(self.observer.failure() or verdict.unexplained(exit_codes.FAULT), None)
            return True
        # Only the first pod sees saves. The last keeps watch too, a little later, in case the first is frozen whole.
        watches = self.pod.index == 0 or (self.pod.is_last and self.peers.connected)
        if watches and self.pod.stage.trains and self.run.resilience.watchdog and self.stop_by == _NEVER:
            overdue = self.watchdog.overdue(now, extra_s=10 if self.pod.index else 0)
            if overdue and not verdicts.failures:
                self._fail(verdict.hang(overdue), None)
        echoed = bool(verdicts.failures) and now > verdicts.failed_at + ECHO_GRACE_S
        return bool(verdicts.explained_at) or echoed or now > self.stop_by

    def _abort(self, launcher: processes.Launcher) -> None:
        self.observer.scanning = False
        if (own := self.observer.failure(still_running=True)) and not self.verdicts.interrupted:
            self._fail(own, None)
        if self.verdicts.hung:
            with contextlib.suppress(OSError):
                count = stacks.collect(self.pod.scratch, self.pod.output, processes.descendants())
                self.log.say(f"kept the Python stacks of {count} ranks in files/stacks/")
        self.log.say("ending the launcher: " + ("the run has failed" if self.verdicts.failures else "its time is up"))
        if not engine_of(self.run).built_in:  # the user's script may have a trap
            launcher.signal_group(signal.SIGTERM)
            deadline = time.monotonic() + 2
            while processes.descendants() and time.monotonic() < deadline:
                self._pump(0.05)

    def _settle(self) -> None:
        """Do not exit ahead of the pod that knows the cause: the Job acts on the first exit that it sees."""
        verdicts = self.verdicts
        while verdicts.failures and not verdicts.interrupted and self.pod.stage.nodes > 1:
            if verdicts.explained_at:
                deadline = verdicts.explained_at + (SETTLE_S if self.peers.connected else 0)
            else:
                deadline = verdicts.failed_at + ECHO_WAIT_S
            if time.monotonic() >= deadline:
                return
            self._pump(0.05)

    def _finish(self, ended: Exit, publisher: Publisher | None) -> None:
        message = verdict.describe(ended)
        self.log.say(f"{message}\nexiting with code {ended.code}")
        self._leave_message(message)  # now, in case the bucket uses up the grace period
        self.records.exit = ended
        if publisher:
            publisher.close()
            if publisher.error:
                self._leave_message(f"{message}\nThe artifacts are incomplete: {publisher.error}")

    def _leave_message(self, message: str) -> None:
        """What `kubectl describe` shows. Kubernetes keeps 4 KiB of it."""
        with contextlib.suppress(OSError, KeyError):
            Path(os.environ["PILOTHOUSE_TERMINATION_LOG"]).write_bytes(self.log.redactor.text(message).encode()[:4000])

    # Events.

    def _post(self, handler: Callable[..., None], *arguments: object) -> None:
        self.events.put(lambda: handler(*arguments))

    def _pump(self, timeout_s: float) -> None:
        with contextlib.suppress(queue.Empty):
            self.events.get(timeout=timeout_s)()
            for _ in range(self.events.qsize()):
                self.events.get_nowait()()

    def _in_thread(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        return thread

    def _read(self, pipe: int) -> None:
        for chunk in self.log.follow(pipe):
            try:
                if seen := self.observer.examine(chunk):
                    self._post(self._observed, seen)
            except Exception as error:  # if this thread ended, the trainer would block on a full pipe
                self.log.say(f"warning: could not examine part of the output: {error!r}")

    def _observed(self, seen: Observation) -> None:
        now = time.monotonic()
        for note in seen.notes:
            self.watchdog.note(now, *note)
            self.peers.send(peers.PROGRESS, note=note)
        if seen.carries_on and not engine_of(self.run).built_in:  # the user's script may try again, or tidy up
            self.crashed_by = _NEVER
        elif seen.rank_crashed and self.run.check_masked_failure:
            self.crashed_by = min(self.crashed_by, now + CRASH_GRACE_S)
        if seen.left_on_signal:  # a rank may have been signalled directly
            self._interrupted(forward=False)
        if seen.closing and not self.launcher_signalled:
            self.closing |= seen.closing
            self.close_by = min(self.close_by, now + SIBLING_GRACE_S)

    def _signalled(self, number: int) -> None:
        if number in (signal.SIGUSR1, signal.SIGUSR2):
            if self.launcher:
                self.launcher.signal_group(number)
        else:
            self.log.say(f"received {signal.Signals(number).name}")
            self._interrupted(forward=True)

    def _interrupted(self, forward: bool, tell_peers: bool = True) -> None:
        if self.stop_by < _NEVER:
            return
        self.verdicts.interrupt()
        if tell_peers and self.verdicts.interrupted:
            self.peers.send(peers.STOPPING)
        # Before the first step there is nothing to save. A middle pod that is cut off cannot know, and so waits.
        idle = not (self.watchdog.stepped or self.run.log_interval > 1) and (
            self.peers.connected or self.pod.index == 0
        )
        allowed = 3 if idle and engine_of(self.run).built_in else self.run.resilience.shutdown_s
        self.stop_by = time.monotonic() + allowed
        if not (self.launcher and forward):
            return
        ranks = {int(path.name) for path in self.pod.rank_pids.glob("*")} & processes.descendants()
        if ranks and self.run.checkpoint.folder and not idle:
            # torchrun would signal their helpers too, a checkpoint writer among them, and an older one gives only 30 s.
            self.log.say(f"passing SIGTERM to the ranks, which have {allowed} s to save and stop")
            processes.kill(ranks, signal.SIGTERM)
        else:
            self.log.say(f"passing SIGTERM to the launcher, which has {allowed} s to stop")
            self.launcher_signalled = True
            self.launcher.signal_group(signal.SIGTERM)

    def _fail(self, failure: Failure, launcher_code: int | None) -> None:
        failure = dataclasses.replace(failure, at=failure.at or time.time(), evidence=failure.evidence[:1000])
        failure = located(failure, self.pod.name, self.pod.node)
        code = verdict.exit_code(failure, launcher_code)
        self.verdicts.add(failure, code, time.monotonic())
        # With one cause known, thousands of pods need not each tell all the others about its echo.
        if failure.kind != ECHO or len(self.verdicts.failures) == 1:
            self.peers.send(peers.FAILED, failure=self.log.redactor.tree(dataclasses.asdict(failure)), code=code)

    def _heard(self, message: peers.Message) -> None:
        kind, now = message["type"], time.monotonic()
        if kind == peers.PROGRESS:
            self.watchdog.note(now, *message["note"])
        elif kind == peers.FAILED:
            self.verdicts.add(jsonform.load(Failure, message["failure"]), message["code"], now)
        elif kind == peers.LOST:
            self.verdicts.add(verdict.peer_lost(message["pod"], message["node"]), exit_codes.FAULT, now)
        elif kind == peers.STOPPING:
            if self.stop_by == _NEVER:
                self.log.say(f"pod {message['pod']} was told to stop")
            self._interrupted(forward=True, tell_peers=False)
        elif kind == peers.GOODBYE and self.stop_by < _NEVER and engine_of(self.run).built_in:
            # Our trainers' ranks leave together. If that pod's are gone, ours have saved or never will.
            self.stop_by = min(self.stop_by, now + 20)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
