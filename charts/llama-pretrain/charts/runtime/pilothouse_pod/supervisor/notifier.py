"""The run's alerts and metrics, which pod 0 sends and serves. Nothing here may delay or end an attempt."""

import contextlib
import os
import re
import shlex
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.node.pod import Pod
from pilothouse_pod.node.timed_subprocess import TimedSubprocess
from pilothouse_pod.records import exit_codes, jsonform
from pilothouse_pod.records.artifact_format import Exit, Failure
from pilothouse_pod.records.checkpoint_records import COUNTERS_FILE, Counters
from pilothouse_pod.records.formatting import counted, duration
from pilothouse_pod.records.log_lines import CHANGE, RESUME_TEST, incidents_in
from pilothouse_pod.records.redaction import WEBHOOK
from pilothouse_pod.supervisor.monitors.run_progress import RunProgress
from pilothouse_pod.telemetry import metrics
from pilothouse_pod.telemetry.pod_log import PodLog
from pilothouse_pod.telemetry.pod_records import attempt_left_no_counters, read_earlier, restart_is_unreported
from pilothouse_pod.telemetry.webhook import Alert, BackgroundSender, Webhook, in_last_hour

PER_HOUR = 5  # messages of one kind. The run's end is always sent
EXIT_WAIT_S = 3  # how long the pod's exit waits for the webhook
_FINAL_KINDS = ("failed", "succeeded")
_INTERRUPTIONS = "an eviction, a preemption, a pause or an update"


class Notifier:
    """The last pod has one too. That one sends an alert only if pod 0 vanishes and the run cannot restart."""

    def __init__(self, pod: Pod, log: PodLog, artifacts: str) -> None:
        self.progress = RunProgress(pod, time.monotonic() - (time.time() - pod.started_at))
        self._pod, self._run, self._log, self._artifacts = pod, pod.run, log, artifacts
        url = os.environ.get(WEBHOOK, "").strip()
        self._sender = BackgroundSender(Webhook(url), log.say) if url else None
        self._sent_at: dict[str, list[float]] = {}  # by kind
        self._dropped: Counter[str] = Counter()
        self._nodes: tuple[str, ...] = ()
        self._exit_code: int | None = None
        self._restart_reported = False
        self._lock = threading.RLock()
        self._reader: TimedSubprocess[tuple[Counters, Failure | None]] | None = None  # of earlier attempts' records
        self._exit_deadline = 0.0

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Takes the lock, and turns any error into a warning."""
        try:
            with self._lock:
                yield
        except Exception as error:
            self._log.say(f"warning: the run's alerts or metrics may be incomplete: {error!r}")

    def start(self) -> None:
        pod, run = self._pod, self._run
        with self._guarded():
            if self._artifacts:
                self._reader = TimedSubprocess(
                    lambda send: send(read_earlier(Path(self._artifacts), pod)), self._on_previous_attempt
                )
            if pod.index == 0 and WEBHOOK in run.secret_env and not self._sender and not run.embedded:
                self._log.say("warning: the webhook's Secret or its key is missing, so this run will send no alerts")
        with self._guarded():
            if pod.index == 0 and run.metrics_port and pod.stage.trains:
                address = "127.0.0.1" if run.embedded else ""
                metrics.serve(address, run.metrics_port, lambda: self.progress.exposition(time.time()))

    def files(self) -> dict[str, bytes]:
        """The counters to publish. There are none until the previous attempt's are read, as these supersede them."""
        if self._pod.index != 0 or not self._reader or not self._reader.wait(0):
            return {}
        with self._lock:
            counters = self.progress.counters()
            counters = replace(
                counters,
                nodes=self._nodes or counters.nodes,
                code=self._exit_code,
                told=self._restart_reported,
                sent=self._sent_at,
            )
            return {COUNTERS_FILE: jsonform.dump(counters)}

    def on_log_line(self, line: str) -> None:
        """Is given each line that the supervisor logs, and sends an alert if it is an incident."""
        if self._pod.index != 0:
            return
        with self._guarded():
            for kind, step, text in incidents_in(f"[pilothouse] {line}".encode(errors="replace")):
                self._send(kind, f"{kind.replace('_', ' ')} at step {step}:", text, command="report")
                if kind in (RESUME_TEST, CHANGE):
                    self._restart_reported = True

    def check_node_swap(self) -> None:
        """Sends an alert if the run has moved to other nodes. An attempt's nodes are known once it has made a step."""
        if self._nodes or self._pod.index != 0 or not self.progress.stepped:
            return
        if self._reader and not self._reader.wait(0):
            return
        with self._guarded():
            self._nodes = tuple(self._pod.nodes())
            now, before = set(self._nodes), set(self.progress.counters().nodes)
            left, joined = sorted(before - now), sorted(now - before)
            if left and joined:
                nodes = f"{', '.join(joined[:4])} in place of {', '.join(left[:4])}"
                self._send("node_swap", f"is training again, on {counted(len(joined), 'other node')}:", nodes)

    def ended(self, ended: Exit) -> None:
        if self._reader:
            self._reader.wait(1)
        self.check_node_swap()
        with self._guarded():
            self._exit_code = ended.code
            self._exit_deadline = time.monotonic() + EXIT_WAIT_S
            self._report_end(ended, self.progress.counters())

    def close(self) -> None:
        if self._reader:
            self._reader.abandon()
        if self._sender:
            self._sender.wait(self._exit_deadline - time.monotonic())

    def _on_previous_attempt(self, found: tuple[Counters, Failure | None]) -> None:
        """Reports a restart that the previous attempt could not. An interrupted pod cannot tell one from a deletion."""
        pod = self._pod
        before, failure = found
        with self._guarded():
            self.progress.before = before
            for kind, times in before.sent.items():
                self._sent_at.setdefault(kind, [float(at) for at in times])
            if failure:
                self._send("restart", "has started again, after a failure:", _describe(failure))
            elif pod.index == 0 and self.progress.follows_pause:
                self._send("resumed", "was resumed after a pause.", command="status")
            elif pod.index == 0 and restart_is_unreported(before, pod):
                if before.code is None or attempt_left_no_counters(before, pod):
                    why = "pod 0 vanished: it was killed, or its node failed"
                elif before.code == exit_codes.INTERRUPTED:
                    why = "an eviction or a preemption"
                else:
                    why = "a failure"
                self._send("restart", f"has started again, after {why}.")

    def _report_end(self, ended: Exit, counters: Counters) -> None:
        pod, failure = self._pod, ended.failure
        counted_restarts = pod.restart_attempt - counters.free_restarts
        restarts = exit_codes.restarts(ended.code, counted_restarts, self._run.resilience.max_restarts)
        if pod.index != 0 and (restarts or not _is_loss_of_pod_0(failure)):
            return
        if not pod.stage.trains:
            where = f" in stage {pod.stage.name}"
        else:
            where = f" after step {counters.step}" if counters.step else ""

        if failure and restarts:
            self._send("restart", f"failed{where}, and restarts:", _describe(failure))
            self._restart_reported = True
        elif failure:
            has_trained = pod.stage.name == "export" and self._run.training_stage.trains
            what = "has finished its training, but the export failed:" if has_trained else f"has failed{where}:"
            self._send("failed", what, _describe(failure))
        elif ended.outcome == "succeeded":
            if pod.stage == self._run.stages[-1]:
                at_step = f", at step {counters.step}" if counters.step else ""
                took = duration(ended.finished_at - counters.began_at)
                what = f"has succeeded{at_step}, after {took}, with {counted(counters.restarts, 'restart')}."
                self._send("succeeded", what, command="report")
        elif self._is_near_time_limit(ended, counters):
            self._send("failed", f"was stopped{where}, most likely by its time limit.")
        elif not (self._artifacts or self._restart_reported):  # with an artifact folder, the next attempt reports this
            self._send("restart", f"was stopped{where}, by {_INTERRUPTIONS}, and restarts unless it was deleted.")

    def _is_near_time_limit(self, ended: Exit, counters: Counters) -> bool:
        """A guess: a pod is not told why it must stop, and the limit's clock starts before the image is pulled."""
        limit_s = self._run.resilience.time_limit_s
        began_at = counters.began_at if self._run.queue else self._pod.started_at
        return bool(limit_s) and ended.finished_at - began_at > limit_s - min(900, limit_s / 2)

    def _send(self, kind: str, what: str, detail: str = "", command: str = "diagnose") -> None:
        if not self._sender:
            return
        now, limited = time.time(), kind not in _FINAL_KINDS
        recent = in_last_hour(self._sent_at.get(kind, ()), now)
        if limited and len(recent) >= PER_HOUR:
            self._dropped[kind] += 1
            return
        self._sent_at[kind] = [*recent, now][-PER_HOUR:]
        notes = []
        if dropped := self._dropped.pop(kind, 0):
            notes.append(f"The hourly limit dropped {counted(dropped, 'earlier message')} of this kind.")
        if limited and len(recent) + 1 == PER_HOUR:
            notes.append(f"This kind has reached its limit of {PER_HOUR} messages an hour, so the next may be dropped.")
        alert = Alert(
            run=self._run.name,
            kind=kind,
            what=what,
            detail=self._log.redactor.text(detail),
            notes=tuple(notes),
            next_command=f"{command} {self._run_argument(kind)}",
        )
        self._sender.send(alert)

    def _run_argument(self, kind: str) -> str:
        """How the suggested command names this run."""
        run, folder = self._run, ""
        if run.embedded:
            folder = self._artifacts
        elif kind == "succeeded":  # the release may be removed at once, as a stage's or a trial's is
            folder = run.artifacts.url
        return shlex.quote(re.sub(r"[<>@`\n]", "?", folder)) if folder else f"{run.name} -n {run.namespace}"


def _is_loss_of_pod_0(failure: Failure | None) -> bool:
    return failure is not None and failure.cause == "peer_lost" and bool(re.search(r"-0-0-\w+$", failure.pod))


def _describe(failure: Failure) -> str:
    return f"{failure.cause} on node {failure.node}. {failure.summary} {failure.evidence}"
