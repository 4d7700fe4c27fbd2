"""What a monitor is."""

from collections.abc import Iterable

from pilothouse_pod.checkpoints.beginning import Beginning
from pilothouse_pod.checkpoints.journal import Entry
from pilothouse_pod.formats.artifact_format import Exit, Failure
from pilothouse_pod.formats.incidents import Incident
from pilothouse_pod.formats.ledger import Reading
from pilothouse_pod.logs.steps import CheckpointEvent
from pilothouse_pod.logs.stragglers import Stragglers

News = Beginning | Reading | CheckpointEvent | Stragglers | Exit
# A failure ends the attempt. A text is a warning, and an incident one that `report` lists. An entry is for the journal.
Finding = Failure | str | Incident | Entry


class Monitor:
    """It reads no clock and does not block. One that raises is dropped with a warning, and the run goes on."""

    def note(self, now: float, kind: str, step: int | None, total: int | None) -> None:
        """Progress that this pod or another has seen. Of several notes of a kind, it may get only the newest."""

    def hear(self, news: News) -> Iterable[Finding]:
        """On pod 0: where the attempt begins, then each loss, save and straggler report, and last how it ended."""
        return ()

    def findings(self, now: float, connected: bool) -> Iterable[Finding]:
        """Asked about twice a second while the pod trains."""
        return ()
