"""What watches an attempt. To add a monitor, write its class and list it in `MONITORS`."""

from collections.abc import Callable, Iterable
from typing import Protocol

from pilothouse_pod.formats.artifact_format import Failure
from pilothouse_pod.monitors.watchdog import HangMonitor
from pilothouse_pod.node.pod import Pod


class Monitor(Protocol):
    """It reads no clock and does not block. One that raises is dropped with a warning, and the run goes on."""

    def note(self, now: float, kind: str, step: int | None, total: int | None) -> None:
        """Progress that this pod or another has seen."""

    def findings(self, now: float, connected: bool) -> Iterable[Failure | str]:
        """Asked about twice a second while the pod trains. A failure ends the attempt, and a text is a warning."""


MONITORS: tuple[Callable[[Pod, float], Monitor], ...] = (HangMonitor,)
