"""Whether we know the image's release of the trainer."""

from pilothouse_pod.artifacts.records import installed_version
from pilothouse_pod.checks.check import Attempt
from pilothouse_pod.engines.record import engine_of


def known_release(attempt: Attempt) -> None:
    engine = engine_of(attempt.pod.run)
    release = engine.package and attempt.pod.index == 0 and installed_version(engine.package)
    if release and release.partition("+")[0] not in engine.known_releases:
        attempt.say(
            f"warning: this image has {engine.package} {release}, which Pilothouse does not know; it knows "
            f"{', '.join(engine.known_releases)}. Settings may be rejected, so try a few steps before a long run"
        )
