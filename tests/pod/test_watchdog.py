"""How long a silence may last."""

import pytest

from pilothouse_pod.supervisor.monitors.watchdog import HangMonitor, Watchdog
from support.commands import chart
from support.pods import pod_of


def test_the_watchdog_allows_for_steps_that_are_not_logged():
    run = chart("workload.arguments={logger.log_interval=50}").run
    assert not Watchdog(run, now=0).overdue(2700 + 50 * 62.53)


def test_the_watchdog_allows_for_start_up_slow_steps_and_saves():
    watchdog = Watchdog(chart().run, now=0)
    assert not watchdog.overdue(2600)
    assert "start-up" in watchdog.overdue(2800)
    for step in range(1, 6):
        watchdog.note(1000 + 100 * step, "step", step, 50)
    assert not watchdog.overdue(1500 + 490)
    assert "500 s are allowed for a step" in watchdog.overdue(1500 + 510)
    watchdog.note(1500, "saving", 5)
    watchdog.note(1500, "step", 5, 50)  # the last pod's line, a moment late
    assert not watchdog.overdue(1500 + 1300)
    watchdog.note(2700, "saved", 5)
    watchdog.note(2800, "step", 6, 50)
    assert "a step" in watchdog.overdue(2800 + 510)
    watchdog.note(2800, "saving", 6)
    assert not watchdog.overdue(2800 + 3 * 1200)
    assert "a save" in watchdog.overdue(2800 + 3 * 1200 + 510)


@pytest.mark.parametrize(("log_interval", "steps"), [(1, range(1, 21)), (3, range(3, 19, 3))])
def test_the_watchdog_allows_for_a_validation_only_while_one_is_due(log_interval, steps):
    values = {"training.validation": {"interval": 20, "batches": 30}, "resilience.stepTime": 1}
    watchdog = Watchdog(chart(f"workload.arguments={{logger.log_interval={log_interval}}}", values=values).run, now=0)
    for step in steps:
        watchdog.note(10 * step, "step", step, 50)
        assert bool(watchdog.overdue(10 * step + 400)) == (step != steps[-1])
    assert "a validation" in watchdog.overdue(10_000)
    watchdog.note(300, "validated", 20)
    assert "a step" in watchdog.overdue(300 + 400)


def test_a_background_save_counts_once_it_is_final_and_one_that_is_late_is_only_a_warning():
    monitor = HangMonitor(pod_of(), now=0)
    for step in range(1, 6):
        monitor.note(step, "step", step, 100)
    for kind in ("saving", "scheduled"):
        monitor.note(5, kind, 5)
    assert "a step" in monitor.allowance()[1]
    for step in range(6, 99):
        monitor.note(10 * step, "step", step, 100)
    assert [list(monitor.findings(990, True)) for _ in range(2)] == [
        ["the background save of step 5 is not complete after 900 s"],
        [],
    ]
    monitor.note(990, "saving", 98)
    monitor.note(991, "saved", 5)
    assert "a save" in monitor.allowance()[1]
    monitor.note(992, "saved", 98)
    assert "a step" in monitor.allowance()[1]
