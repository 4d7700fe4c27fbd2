"""Whether we know the image's release of the trainer, and any fault that it has in this run."""

from pilothouse_pod.artifacts.records import installed_version
from pilothouse_pod.checks.check import Attempt, Result
from pilothouse_pod.engines.bridge_faults import known_faults
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.artifact_format import FATAL, Failure


def known_release(attempt: Attempt) -> None:
    engine = engine_of(attempt.pod.run)
    release = engine.package and attempt.pod.index == 0 and installed_version(engine.package)
    if release and release.partition("+")[0] not in engine.known_releases:
        attempt.say(
            f"warning: this image has {engine.package} {release}, which Pilothouse does not know; it knows "
            f"{', '.join(engine.known_releases)}. Settings may be rejected, so try a few steps before a long run"
        )


def faults(attempt: Attempt) -> Result | None:
    """In every stage that leads to training, so that the first one stops the run."""
    run = attempt.pod.run
    found = "; ".join(known_faults(run)) if run.check_settings and attempt.pod.stage.name != "export" else ""
    return Result(Failure(cause="bad_configuration", kind=FATAL, summary=f"{found}.")) if found else None
