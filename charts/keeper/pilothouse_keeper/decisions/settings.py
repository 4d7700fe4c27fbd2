"""What the chart's values, or `heal`, allow the decisions."""

from dataclasses import dataclass

from pilothouse_keeper import records


@dataclass(frozen=True, kw_only=True)
class Settings:
    namespaces: tuple[str, ...] = ()  # none: all
    max_quarantined: float | None = None  # None: a tenth of the nodes, and at least 2
    # From NotReady. By then a pod that was only cut off has missed its peers for 40 s, and killed its ranks.
    dead_after_s: float = 20
    by: str = records.KEEPER
    probe_namespace: str = ""  # where the chart's probe pods run. With none, no node is probed

    def covers(self, namespace: str) -> bool:
        return not self.namespaces or namespace in self.namespaces
