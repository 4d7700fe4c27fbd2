"""A programme as it is installed: each phase's run as its pods resolve it, and how far it has come."""

import dataclasses
from dataclasses import dataclass

from pilothouse.clients.kube_kinds import Object
from pilothouse.errors import InputError, PilothouseError
from pilothouse.releases import earlier_run, in_force
from pilothouse.releases.driver import Driver, Release
from pilothouse.releases.earlier_run import Earlier
from pilothouse.status import jobsets
from pilothouse.status.progress import Progress
from pilothouse.values.rendering import Rendered, phases_of
from pilothouse_pod.records.chain import is_gated
from pilothouse_pod.spec.allocation import Known
from pilothouse_pod.spec.run import Run


@dataclass(frozen=True, kw_only=True)
class InstalledPhase:
    rendered: Rendered
    release: Release  # of the phase as a run
    jobsets: list[Object]
    earlier: Earlier | None = None  # what its checkpoint folder holds
    progress: Progress = Progress()

    @property
    def run(self) -> Run:
        return self.rendered.run

    @property
    def has_begun(self) -> bool:
        """Whether its training's turn has come."""
        training = jobsets.main_jobset(self.jobsets)
        return bool(training and not is_gated(training))

    @property
    def has_trained(self) -> bool:
        training = jobsets.main_jobset(self.jobsets)
        return bool(training and jobsets.is_completed(training))

    @property
    def has_failed(self) -> bool:
        """In its training, or before it."""
        return not self.has_trained and any(map(jobsets.is_failed, self.jobsets))

    @property
    def holds_nodes(self) -> bool:
        return self.has_begun and not self.has_trained and self.release.holds_nodes

    @property
    def reached(self) -> int | None:
        return self.progress.step or (self.earlier.step if self.earlier else None)


Phases = dict[str, InstalledPhase]


def read(driver: Driver, programme: str) -> Phases:
    """From Helm's record, which also has a phase whose objects an interrupted command has removed."""
    history = in_force.read_history(driver.cluster, programme)
    if not history:
        raise PilothouseError(f"Helm has not finished installing {programme}; wait, or delete it and deploy it again")
    whole = Rendered(history[-1]["manifest"])
    known: dict[str, Known] = {}
    found: Phases = {}
    for index, name in enumerate(part.run.phase.name for part in phases_of(whole, {})):
        part = phases_of(whole, known)[index]
        release = Release(name=part.run.name, state=driver.state(part.run.name))
        phase = InstalledPhase(rendered=part, release=release, jobsets=driver.jobsets(release.name))
        progress = driver.progress(release.name) if phase.has_begun and not phase.has_trained else Progress()
        earlier = earlier_run.of_release(part.run, progress.step, finished=phase.has_trained)
        if earlier:
            known[name] = earlier.known
            part = Rendered(part.text, earlier.known)
        found[name] = dataclasses.replace(phase, rendered=part, earlier=earlier, progress=progress)
    return found


def begun_from(phases: Phases, parent: str) -> list[str]:
    """The phases that have started from its last checkpoint."""
    return [
        name for name, each in phases.items() if each.run.phase.parent == parent and (each.has_begun or each.earlier)
    ]


def current(phases: Phases, programme: str) -> str:
    """The one that trains, or else the last that has begun."""
    begun = [name for name, each in phases.items() if each.has_begun]
    under_way = [name for name in begun if not phases[name].has_trained]
    if len(under_way) > 1:
        names = " or ".join(phases[name].run.name for name in under_way)
        raise InputError(f"{programme} has several phases under way; name one, as {names}")
    return (under_way or begun or list(phases)[:1])[-1]
