"""Decides whether a plugin that came by a change in place stays, or the run goes back to the values that it had."""

from collections.abc import Iterator

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records.artifact_format import FATAL, UNKNOWN, Exit
from pilothouse_pod.supervisor.monitors.monitor import Monitor, MonitorEvent
from pilothouse_pod.supervisor.monitors.watchdog import HANG
from pilothouse_pod.telemetry.signatures import FATAL_AT_FIRST, PLUGIN_ERROR

ACCEPTED, REFUSED = "values_accepted", "values_refused"  # kinds of JournalEntry
TRIAL_STEPS = 10
_OF_CODE = (*FATAL_AT_FIRST, HANG, "loss_not_finite", "cuda_kernel_error")  # a plugin may cause these with no frame


class NewPluginMonitor(Monitor):
    def __init__(self, pod: Pod, now: float) -> None:
        self._is_on_trial = pod.past.tries_plugin and pod.index == 0
        self._first = self._last = 0  # of this attempt's steps

    def note(self, now: float, kind: str, step: int | None, total: int | None) -> None:
        if kind == "step" and step:
            self._first, self._last = self._first or step, step

    def findings(self, now: float, connected: bool) -> Iterator[JournalEntry]:
        if self._is_on_trial and self._last - self._first + 1 >= TRIAL_STEPS:
            self._is_on_trial = False
            yield JournalEntry(ACCEPTED)

    def on_event(self, event: MonitorEvent) -> Iterator[JournalEntry]:
        if not (self._is_on_trial and isinstance(event, Exit)):
            return
        failure = event.failure
        if event.outcome == "succeeded":
            yield JournalEntry(ACCEPTED)
        elif failure and failure.kind != FATAL and (failure.kind == UNKNOWN or failure.cause in _OF_CODE):
            evidence = "" if failure.cause == PLUGIN_ERROR.cause else failure.evidence  # its summary quotes that
            yield JournalEntry(REFUSED, text=f"{failure.summary} {evidence}".strip())
