"""The container's command. It wraps whatever launcher was given with logs, signals, a watchdog and a true exit code.

Threads and signal handlers only post events. The main thread gives them to the machine, and does what it answers.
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
from typing import TYPE_CHECKING

from pilothouse_pod.checkpoints import journal
from pilothouse_pod.node import changes, lease, processes, sockets, stacks
from pilothouse_pod.node.hand_over import hand_over
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.node.secrets import redactor_for, take_arguments
from pilothouse_pod.node.timed_subprocess import TimedSubprocess
from pilothouse_pod.records import termination
from pilothouse_pod.records.artifact_format import LOG_SPOOL, Exit, StartId
from pilothouse_pod.records.log_lines import exit_line, start_line
from pilothouse_pod.records.redaction import WEBHOOK
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.overrides import fill_variables
from pilothouse_pod.supervisor import events, messages, verdict
from pilothouse_pod.supervisor.checks import folder_lock
from pilothouse_pod.supervisor.machine import MONITORS, RUNNING, Machine
from pilothouse_pod.supervisor.monitors.observer import Observer
from pilothouse_pod.supervisor.peers import Peers
from pilothouse_pod.supervisor.preflight import Readiness, prepare
from pilothouse_pod.telemetry.pod_log import PodLog
from pilothouse_pod.telemetry.pod_records import Records
from pilothouse_pod.telemetry.publisher import Publisher

if TYPE_CHECKING:
    from pilothouse_pod.supervisor.notifier import Notifier

UNLOCK_S = 10  # to release the checkpoint folder
LAST_PRUNING_S = 120  # the same after a success, when old checkpoints are also deleted

_Update = Readiness | events.Displaced | events.Changed | str  # from the preparation's subprocess


class Supervisor:
    def __init__(self, pod: Pod) -> None:
        self.pod, self.run = pod, pod.run
        self.started_at = pod.started_at
        self.arguments = fill_variables(take_arguments(pod), os.environ)
        self.artifacts = os.environ.get("ARTIFACT_DIR", "")
        if not os.path.isabs(self.artifacts) or os.path.normpath(self.artifacts) in ("/", "//"):
            self.artifacts = ""
        redactor = redactor_for(pod, self.arguments)
        self.log = PodLog(redactor, pod.scratch / LOG_SPOOL if self.artifacts or pod.run.wandb.project else None)
        self.records = Records(pod, redactor, self.started_at)
        self.observer = Observer(self.records)
        self.events: queue.SimpleQueue[events.Event | None] = queue.SimpleQueue()  # None only wakes the loop
        self._revision = "" if pod.past.failure or pod.past.hung else pod.run.revision  # which it could not find out
        self.peers = Peers(
            pod.job_uid,
            pod.name,
            pod.node,
            lambda data: self.events.put(messages.parse(data)),
            self._on_join,
            self._revision,
        )
        self.notifier: Notifier | None = None
        monitors = MONITORS
        has_webhook = WEBHOOK in os.environ or WEBHOOK in pod.run.secret_env
        if (pod.index == 0 or pod.is_last) and (pod.run.metrics_port or has_webhook):
            from pilothouse_pod.supervisor import notifier  # only here, as the HTTP modules are slow to import

            self.notifier = notifier.Notifier(pod, self.log, self.artifacts)
            run_progress = self.notifier.progress
            monitors = (*MONITORS, lambda *_: run_progress)
        self.machine = Machine(pod, self._now(), monitors)
        self.readiness = Readiness()
        self.publisher: Publisher | None = None
        self.launcher: processes.Launcher | None = None
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._observing = threading.Lock()

    def supervise(self) -> int:
        pod = self.pod
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda received, _: self.events.put(events.Signalled(received)))
        signal.signal(signal.SIGCHLD, lambda *_: self.events.put(None))
        signal.signal(signal.SIGPROF, signal.SIG_IGN)  # for the ranks to inherit, as in Google's pods for TCPXO
        sockets.allow_many()  # for the ranks too: each part of the data holds nine files open
        pod.output.mkdir(parents=True, exist_ok=True)
        # `pilothouse diagnose` reads the stage and the node from this line.
        self.log.say(start_line(pod.index, pod.stage.nodes, pod.stage.name, pod.node))
        if pod.index == 0:
            for notice in self.run.notices:
                self.log.say(f"notice: {notice}")
        # Before any thread starts, so that the fork can use whatever it likes.
        preparation = TimedSubprocess(
            self._prepare_and_hold,
            self._on_preparation_update,
            lambda error: self.events.put(events.PreflightDone(verdict.preparation_failed(error))),
        )
        if self.notifier:
            self.notifier.start()
        if not engine_of(self.run).only_probes:  # where the loss of a pod is a result, and must not end the others
            self._connect()
        self._start_publisher()
        if pod.stage.trains:
            lease.watch(self.run, self.log.say, lambda: self.events.put(events.Signalled(signal.SIGTERM)))

        exited = False
        while not self.machine.exit:
            self._handle_queued(self.machine.tick_s)
            code = self.launcher.poll() if self.launcher and self.machine.phase in RUNNING else None
            if code is not None:
                self._reader.join(0 if exited else 0.5)  # for a `tee` to finish
                exited = True
                self._handle_queued(0)
                self._handle(events.Exited(code, len(processes.descendants())))
            self._handle(events.Tick())
            if self.notifier:
                self.notifier.check_node_swap()
        preparation.abandon()
        preparation.wait(0.5)  # for its last messages
        self._finish(self.machine.exit)
        return self.machine.exit.code

    def _now(self) -> events.Now:
        return events.Now(time.monotonic(), time.time(), self.peers.connected)

    def _handle_queued(self, timeout_s: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._handle(self.events.get(timeout=timeout_s))
            for _ in range(self.events.qsize()):
                self._handle(self.events.get_nowait())

    def _handle(self, event: events.Event | None) -> None:
        if event is None:
            return
        for action in self.machine.handle(event, self._now()):
            answer = self._perform(action)
            if answer is not None:
                self.events.put(answer)

    def _perform(self, action: events.Action) -> events.Event | None:
        match action:
            case events.Log(text):
                self._log_and_notify(text)
            case events.Send(message):
                content = dataclasses.asdict(message)
                if isinstance(message, messages.Failed):  # it quotes the log
                    content = self.log.redactor.tree(content)
                self.peers.send(messages.TYPES[type(message)], **content)
            case events.Journal(entry):
                with contextlib.suppress(OSError):  # that save is then never pruned
                    journal.add(self.pod.journal, dataclasses.replace(entry, text=self.log.redactor.text(entry.text)))
            case events.Publish() if self.publisher:
                self.publisher.wake()
            case events.Launch():
                try:
                    self.launcher = processes.Launcher(self._argv(), self.readiness.env)
                except (OSError, ValueError) as error:
                    return events.NotLaunched(str(error))
                self._reader.start()
            case events.FindRanks():
                started = {int(path.name) for path in self.pod.rank_pids.glob("*")}
                return events.Ranks(frozenset(started & processes.descendants()))
            case events.Signal(number, None) if self.launcher:
                self.launcher.signal_group(number)
            case events.Signal(number, pids) if pids:
                processes.kill(pids & processes.descendants(), number)
            case events.CollectErrors():
                with self._observing:
                    self.observer.scanning = False
                    return self.observer.output_errors(self.machine.progress.finished)
            case events.End(keep_stacks, warning_s) if self.launcher:
                if keep_stacks:
                    with contextlib.suppress(OSError):
                        count = stacks.collect(self.pod.scratch, self.pod.output, processes.descendants())
                        self.log.say(f"kept the Python stacks of {count} ranks in files/stacks/")
                self.launcher.kill_all(warning_s)
                self._reader.join(10)
                self._handle_queued(0)
                with self._observing:
                    return events.Ended(self.observer.output_errors(self.machine.progress.finished))
            case events.Leave():
                self.peers.leave()
                return events.Left()
        return None

    def _log_and_notify(self, text: str) -> None:
        self.log.say(text)
        if self.notifier:
            self.notifier.on_log_line(text)

    def _argv(self) -> list[str]:
        if self.pod.stage.trains:
            return ["bash", os.environ["PILOTHOUSE_LAUNCHER"], *self.arguments]
        return [sys.executable, str(self.pod.runtime), "stage", *self.arguments]

    # What the preparation's subprocess and the threads do.

    def _prepare_and_hold(self, send: Callable[[_Update], None]) -> None:
        if prepare(self.pod, self.arguments, send):
            threading.Thread(target=folder_lock.apply_journal_forever, args=(self.pod, send), daemon=True).start()
            if self.run.revision:
                threading.Thread(target=self._watch_for_changes, args=(send,), daemon=True).start()
            failure = folder_lock.wait_until_displaced(self.pod)
            if failure:
                send(events.Displaced(failure))

    def _watch_for_changes(self, send: Callable[[_Update], None]) -> None:
        for refusal in changes.watch(self.run, self.pod.jobset_uid):
            send(events.Changed(refusal))

    def _on_join(self, node: str, revision: str) -> None:
        if revision and self._revision not in ("", revision):  # the values changed while the pods were starting
            self.events.put(events.Changed())
        with contextlib.suppress(OSError, UnicodeError), self.pod.joined_file.open("a") as file:
            file.write(" ".join(node.split()) + "\n")

    def _on_preparation_update(self, update: _Update) -> None:
        if isinstance(update, str):
            self._log_and_notify(update)
            return
        if isinstance(update, events.Displaced | events.Changed):
            self.events.put(update)
            return
        self.readiness = update
        self.records.describe(self._argv(), update.trainer, update.env, update.measurements)
        if update.busy_with:
            self.events.put(events.Checking(update.busy_with, update.allowed_s))
        else:
            self.events.put(events.PreflightDone(update.failure, update.finished, update.resume_point))

    def _read_output(self) -> None:
        assert self.launcher
        for chunk in self.log.follow(self.launcher.output):
            try:
                with self._observing:
                    seen = self.observer.examine(chunk)
                if seen:
                    self.events.put(seen)
            except Exception as error:  # if this thread ended, the trainer would block on a full pipe
                self.log.say(f"warning: could not examine part of the output: {error!r}")

    # The start and the finish.

    def _connect(self) -> None:
        host, port, nodes = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]) + 1, self.pod.stage.nodes
        if self.pod.index:
            self.peers.join(host, port)
        elif nodes > 1:
            try:
                room = self.peers.host(host if self.run.embedded else "", port)
            except OSError as error:
                self.log.say(f"warning: cannot listen on port {port}, so pods will not share their failures: {error}")
                return
            if room < nodes - 1:
                self.log.say(
                    f"warning: `ulimit -n` has room for {room} pods, so the rest will not share their failures"
                )

    def _start_publisher(self) -> None:
        if not self.artifacts:
            self.log.say("there is no artifact folder (ARTIFACT_DIR), so this log is kept only as long as the pod")
            return
        pod = self.pod
        job, uid = (re.sub(r"\W", "", text)[:8] for text in (pod.job_uid, pod.uid))
        start = StartId(self.started_at, pod.stage.name, pod.index, job, uid)
        self.log.say(f"artifacts: {self.run.artifacts.url or self.artifacts}/{start.folder}")
        curves = Path(self.run.phase.folder or self.artifacts)
        self.publisher = Publisher(
            Path(self.artifacts), start, self.log, pod.output, self._files, self._shapes_the_model, curves
        )
        self.publisher.start(
            self.run.artifacts.publish_every_s, lambda: pod.index == 0 or pod.is_last or self.records.has_steps
        )

    def _shapes_the_model(self) -> bool:
        """A deployment that is refused, or has nothing left to train, does not."""
        return not self.pod.past.began or self.machine.progress.stepped

    def _files(self) -> dict[str, bytes]:
        """In the order in which they are published: start.json first, and the notifier's before exit.json."""
        first, *others = self.records.files().items()
        of_notifier = self.notifier.files() if self.notifier else {}
        return dict([first, *of_notifier.items(), *others])

    def _finish(self, ended: Exit) -> None:
        message = verdict.termination_of(ended)
        self.log.say(f"{message.text()}\n{exit_line(ended.code)}")
        self._leave_message(message)  # now, in case the bucket uses up the grace period
        if self.notifier:
            self.notifier.ended(ended)
        self.records.exit = ended
        mark = self.readiness.attempt_mark
        if mark:
            with contextlib.suppress(OSError):
                unlocking = TimedSubprocess[str](
                    lambda say: folder_lock.release(self.pod, mark, ended, say), self.log.say
                )
                unlocking.wait(LAST_PRUNING_S if ended.outcome == termination.SUCCEEDED else UNLOCK_S)
                unlocking.abandon()
        if ended.outcome == termination.SUCCEEDED and (warning := hand_over(self.pod)):
            self.log.say(warning)
        if self.publisher:
            self.publisher.close()
            if self.publisher.error:
                self._leave_message(dataclasses.replace(message, artifacts_error=self.publisher.error))
        if self.notifier:
            self.notifier.close()

    def _leave_message(self, message: termination.Termination) -> None:
        """The termination message, which `kubectl describe` shows and the keeper reads."""
        with contextlib.suppress(OSError, KeyError):
            Path(os.environ["PILOTHOUSE_TERMINATION_LOG"]).write_bytes(message.encode(self.log.redactor.text))
