"""Pod 0 speaks for the run: to its webhook, and as metrics. Nothing here may hold up or end an attempt."""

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
from pilothouse_pod.records.checkpoint_records import TALLY_FILE, Counters
from pilothouse_pod.records.formatting import counted, duration
from pilothouse_pod.records.log_lines import incidents_in
from pilothouse_pod.records.redaction import WEBHOOK
from pilothouse_pod.supervisor.monitors.run_progress import RunProgress
from pilothouse_pod.telemetry import metrics
from pilothouse_pod.telemetry.pod_log import PodLog
from pilothouse_pod.telemetry.pod_records import has_gap, is_untold, read_earlier
from pilothouse_pod.telemetry.webhook import Webhook, harmless

PER_HOUR = 5  # messages of one kind, apart from the run's end
LAST_WORD_S = 3  # that the pod's exit waits for the endpoint
_ENDS = ("failed", "succeeded")
_STOPPED = "an eviction, a preemption or a pause"


class Notifier:
    """The last pod has one too, which speaks only if pod 0 vanishes and the run cannot restart."""

    def __init__(self, pod: Pod, log: PodLog, artifacts: str) -> None:
        self.course = RunProgress(pod, time.monotonic() - (time.time() - pod.started_at))
        self._pod, self._run, self._log, self._artifacts = pod, pod.run, log, artifacts
        url = os.environ.get(WEBHOOK, "").strip()
        self._webhook = Webhook(url, log.say) if url else None
        self._sent: dict[str, list[float]] = {}
        self._held: Counter[str] = Counter()
        self._nodes: tuple[str, ...] = ()
        self._code: int | None = None
        self._told = False
        self._lock = threading.RLock()
        self._reading: TimedSubprocess[tuple[Counters, Failure | None]] | None = None
        self._last_word_by = 0.0

    @contextlib.contextmanager
    def _carefully(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except Exception as error:
            self._log.say(f"warning: the run's messages or metrics may be incomplete: {error!r}")

    def start(self) -> None:
        pod = self._pod
        with self._carefully():
            if self._artifacts:
                self._reading = TimedSubprocess(
                    lambda tell: tell(read_earlier(Path(self._artifacts), pod)), self._continue
                )
            if WEBHOOK in self._run.secret_env and not (self._webhook or pod.index or self._run.embedded):
                self._log.say("warning: the webhook's Secret or its key is missing, so nobody will be told of this run")
        with self._carefully():
            if self._run.metrics_port and pod.stage.trains and not pod.index:
                address, course = "127.0.0.1" if self._run.embedded else "", self.course
                metrics.serve(
                    address,
                    self._run.metrics_port,
                    lambda: metrics.exposition(pod.run.name, course.samples(time.time())),
                )

    def files(self) -> dict[str, bytes]:
        """Nothing until the last attempt's is known, or this one would take its place."""
        if self._pod.index or not (self._reading and self._reading.wait(0)):
            return {}
        with self._lock:
            tally = self.course.tally()
            nodes = self._nodes or tally.nodes
            return {
                TALLY_FILE: jsonform.dump(
                    replace(tally, nodes=nodes, code=self._code, told=self._told, sent=self._sent)
                )
            }

    def said(self, line: str) -> None:
        """Of the supervisor's own lines, the incidents are passed on."""
        with self._carefully():
            for kind, step, text in incidents_in(f"[pilothouse] {line}".encode(errors="replace")):
                if not self._pod.index:
                    self._tell(kind, f"{kind.replace('_', ' ')} at step {step}:", text, "report")

    def look(self) -> None:
        """Once this attempt trains, its nodes are known."""
        if self._nodes or self._pod.index or not self.course.stepped or (self._reading and not self._reading.wait(0)):
            return
        with self._carefully():
            self._nodes, before = tuple(self._pod.nodes()), self.course.before.nodes
            left, joined = sorted({*before} - {*self._nodes}), sorted({*self._nodes} - {*before})
            if left and joined:
                nodes = f"{', '.join(joined[:4])} in place of {', '.join(left[:4])}"
                self._tell("node_swap", f"trains again, on {counted(len(joined), 'other node')}:", nodes, "diagnose")

    def ended(self, ended: Exit) -> None:
        if self._reading:
            self._reading.wait(1)
        self.look()
        with self._carefully():
            self._code, self._last_word_by = ended.code, time.monotonic() + LAST_WORD_S
            self._tell_end(ended, self.course.tally())

    def close(self) -> None:
        if self._reading:
            self._reading.abandon()
        if self._webhook:
            self._webhook.wait(self._last_word_by - time.monotonic())

    def _continue(self, found: tuple[Counters, Failure | None]) -> None:
        """A failure was told as it happened. Only now is it known that an interruption was no deletion."""
        pod, (before, failure) = self._pod, found
        with self._carefully():
            self.course.before = before
            self._sent = {kind: [*map(float, times)] for kind, times in before.sent.items()} | self._sent
            if failure:
                self._tell("restart", "has started again, after a failure:", _cause(failure), "diagnose")
            elif is_untold(before, pod) and not pod.index:
                why = _STOPPED if before.code == exit_codes.INTERRUPTED else "a failure"
                if before.code is None or has_gap(before, pod):
                    why = "pod 0 vanished: it was killed, or its node failed"
                self._tell("restart", f"has started again, after {why}.", "", "diagnose")

    def _tell_end(self, ended: Exit, tally: Counters) -> None:
        pod, limits, failure = self._pod, self._run.resilience, ended.failure
        where = (
            f" in stage {pod.stage.name}" if not pod.stage.trains else f" after step {tally.step}" * bool(tally.step)
        )
        again = exit_codes.restarts(ended.code, pod.restart_attempt - tally.free_restarts, limits.max_restarts)
        lasted_s = ended.finished_at - (tally.began_at if self._run.queue else pod.started_at)
        if pod.index and (
            again or not (failure and failure.cause == "peer_lost" and re.search(r"-0-0-\w+$", failure.pod))
        ):
            return
        if failure:
            what = ("restart", f"failed{where}, and restarts:") if again else ("failed", f"has failed{where}:")
            self._tell(*what, _cause(failure), "diagnose")
            self._told = again
        elif ended.outcome == "succeeded":
            if pod.stage == self._run.stages[-1]:
                steps = f", at step {tally.step}" * bool(tally.step)
                took = f"{duration(ended.finished_at - tally.began_at)}, with {counted(tally.restarts, 'restart')}"
                self._tell("succeeded", f"has succeeded{steps}, after {took}.", "", "report")
        # The limit's clock starts before the image is pulled, and a pod is not told why it must stop.
        elif limits.time_limit_s and lasted_s > limits.time_limit_s - min(900, limits.time_limit_s / 2):
            self._tell("failed", f"was stopped{where}, most likely by its time limit.", "", "diagnose")
        elif not self._artifacts:
            self._tell(
                "restart", f"was stopped{where}, by {_STOPPED}, and restarts unless it was deleted.", "", "diagnose"
            )

    def _tell(self, kind: str, what: str, detail: str, command: str) -> None:
        run, now = self._run, time.time()
        recent = [at for at in self._sent.get(kind, ()) if at > now - 3600]
        if not self._webhook or (len(recent) >= PER_HOUR and kind not in _ENDS):
            self._held[kind] += 1
            return
        self._sent[kind] = [*recent, now][-PER_HOUR:]
        lines = [f"{run.name} {what} {harmless(self._log.redactor.text(detail))}".strip()]
        if held := self._held.pop(kind, 0):
            lines.append(f"{counted(held, 'message')} of this kind went unsent before this one.")
        if len(recent) + 1 == PER_HOUR and kind not in _ENDS:
            lines.append(f"That is {PER_HOUR} of this kind within an hour, so the next are held back.")
        # A release that has succeeded may be removed at once, as a stage's or a trial's is.
        folder = self._artifacts if run.embedded else run.artifacts.url * (kind == "succeeded")
        target = shlex.quote(re.sub(r"[<>@`\n]", "?", folder)) if folder else f"{run.name} -n {run.namespace}"
        lines.append(f"Next: `pilothouse {command} {target}`")
        self._webhook.send({"text": "\n".join(lines), "run": run.name, "kind": kind})


def _cause(failure: Failure) -> str:
    return f"{failure.cause} on node {failure.node}. {failure.summary} {failure.evidence}"
