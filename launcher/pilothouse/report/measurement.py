"""A real run's measurements, for the plan of another."""

from pilothouse.errors import InputError
from pilothouse.planning.time_left import Measurement
from pilothouse.report.build import report_for, summarise
from pilothouse.report.forecast import measurement_of
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry.throughput import describe


def read_measurement(location: str, planned: Run) -> Measurement:
    """A plain log is taken to be of the planned run, but for the sizes that it states itself."""
    report = report_for(location)
    if report.history.plain:
        report = summarise(report.history, planned)
    found = measurement_of(report)
    if not found.timings:
        raise InputError(f"{location} has no timed step after its warm-up yet; wait for some, or plan without it")
    timing = found.timing_for(planned)
    if not (timing and timing.steps):
        theirs = describe(report.run) if report.run else "a run of unknown settings"
        raise InputError(
            f"{location} measured {theirs}, which says nothing about {describe(planned)}; "
            "give a run of the same model on the same platform"
        )
    return found
