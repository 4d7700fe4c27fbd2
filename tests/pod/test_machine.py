"""The supervisor's races, on a fake clock. A story is a list of events, between numbers of seconds that pass."""

import dataclasses
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilothouse_pod.checkpoints.attempts import Progress
from pilothouse_pod.node.pod import Past
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.records.log_lines import SCORING_PAIRS, SKIPPING
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.spec.run import NO_LIMIT
from pilothouse_pod.supervisor import events
from pilothouse_pod.supervisor.events import Checking, Exited, Log, PreflightDone, Send, Signal, Signalled
from pilothouse_pod.supervisor.machine import MONITORS, Machine, Phase
from pilothouse_pod.supervisor.messages import Failed, Goodbye, Lost, Progressed, Stopping
from pilothouse_pod.supervisor.monitors import observer
from pilothouse_pod.supervisor.monitors.monitor import Monitor
from pilothouse_pod.supervisor.monitors.new_plugin import ACCEPTED, REFUSED
from pilothouse_pod.supervisor.monitors.observer import Observation
from pilothouse_pod.telemetry.pod_records import Records
from support.pods import LIMITS, pod_of

START = 1000.0
OOM, NIC, ODD, ECHO = (
    Failure(cause=cause, kind=kind, summary="", at=START)
    for cause, kind in (("oom", "fatal"), ("nic", "fault"), ("odd", "unknown"), ("echo", "echo"))
)
READY, TERM = PreflightDone(), Signalled(signal.SIGTERM)
STEP, LAST_STEP = (Observation(notes=(("step", number, 100),)) for number in (1, 100))
RAISED, CLOSING = Observation(rank_crashed=True), Observation(closing=frozenset([8]))
RANKS = frozenset([7, 8])


def printed(failure, certain=True, crashed=False):
    return observer.OutputErrors(failure=failure, while_running=failure if certain else None, crashed=crashed)


class FakeLoop:
    """Stands in for the loop: it answers at once, and ticks ten times a second."""

    def __init__(self, story, connected=True, monitors=MONITORS, **pod):
        self.tenths, self.connected, self.actions = 0, connected, []
        self.output_errors = observer.OutputErrors()
        self.machine = Machine(pod_of(**pod), self.now(), monitors)
        for item in story:
            if isinstance(item, int | float):
                self.wait(item)
            elif isinstance(item, observer.OutputErrors):
                self.output_errors = item
            else:
                self.handle(item)

    def now(self):
        return events.Now(START + self.tenths / 10, START + self.tenths / 10, self.connected)

    def handle(self, event):
        answers = {
            events.FindRanks: events.Ranks(RANKS),
            events.CollectErrors: self.output_errors,
            events.End: events.Ended(self.output_errors),
            events.Leave: events.Left(),
        }
        actions = self.machine.handle(event, self.now())
        self.actions += actions
        for action in actions:
            if type(action) in answers:
                self.handle(answers[type(action)])

    def wait(self, seconds):
        for _ in range(round(10 * seconds)):
            if not self.machine.exit:
                self.tenths += 1
                self.handle(events.Tick())

    def ending(self):
        self.wait(1000)
        ended = self.machine.exit
        return ended.code, ended.failure and ended.failure.cause, pytest.approx(ended.finished_at - START, abs=0.25)


# Name -> the story, the pod, and its exit code, cause and time.
STORIES = {
    "success": ([READY, LAST_STEP, 9, Exited(0)], {}, (0, None, 9)),
    "nothing left to train": ([PreflightDone(finished=True)], {}, (0, None, 0)),
    "a check fails": ([PreflightDone(NIC)], {}, (1, "nic", 0.5)),
    "each check has its own time": ([90, Checking("dns", 50)], {}, (1, "preparation_hung", 140.5)),
    "a peer fails during the checks": ([5, Failed(OOM, 42), READY], {}, (42, "oom", 5.5)),
    "evicted during the checks": ([5, TERM, READY], {}, (143, None, 5)),
    "no launcher": ([READY, events.NotLaunched("x")], {}, (42, "launcher_missing", 0.5)),
    "an unexplained exit keeps its code": ([READY, Exited(7)], {}, (7, "launcher_failed", 0.5)),
    "a launcher's own 143 is no eviction": ([READY, Exited(143)], {}, (1, "launcher_failed", 0.5)),
    "a lone pod waits for nobody": ([READY, printed(ECHO), Exited(1)], {"nodes": 1}, (1, "echo", 0)),
    "a lost peer is waited for": ([READY, printed(ECHO), Exited(1), 14, Failed(OOM, 42)], {}, (42, "oom", 14.5)),
    "but not for ever": ([READY, printed(ECHO), Exited(1)], {}, (1, "echo", 15)),
    "a peer that lost us waits for us": ([READY, Failed(ECHO, 1), 4, printed(ODD), Exited(3)], {}, (3, "odd", 4.5)),
    "an eviction explains a lost peer": ([READY, printed(ECHO), Exited(1), 2, Stopping("b")], {}, (143, None, 2)),
    "an eviction excuses no fault": ([READY, Failed(NIC, 1), TERM], {}, (1, "nic", 0.5)),
    "a fault after an eviction is its doing": ([READY, STEP, TERM, 1, Lost("b")], {}, (143, None, 1)),
    "a fatal error outranks an eviction": ([READY, STEP, TERM, 1, Failed(OOM, 42)], {}, (42, "oom", 1)),
    "a save and exit 0 is no success": ([READY, STEP, TERM, 40, Exited(0)], {}, (143, None, 40)),
    "unless it was the last step": ([READY, LAST_STEP, TERM, 4, Exited(0)], {}, (0, None, 4)),
    "a rank was signalled directly": ([READY, Observation(wants_restart=True), Exited(0)], {}, (143, None, 0)),
    "the time to save runs out": ([READY, STEP, TERM, 30, TERM], {}, (143, None, 60)),
    "nothing to save yet": ([READY, TERM], {}, (143, None, 3)),
    "a pod that is cut off cannot know that": ([READY, TERM], {"index": 1, "connected": False}, (143, None, 60)),
    "another pod's ranks have saved": ([READY, STEP, TERM, 5, Goodbye("b")], {}, (143, None, 25)),
    "a shell's children outlive it": (
        [READY, TERM, Exited(143, 2), 2, Exited(143)],
        {"engine": "custom"},
        (143, None, 2),
    ),
    "displaced in mid-save": ([READY, STEP, TERM, 5, events.Displaced(NIC)], {}, (143, None, 5)),
    "reports keep coming": ([READY, *[Failed(NIC, 1), 0.4] * 3, Failed(OOM, 42)], {}, (42, "oom", 1.7)),
    "and never stop": ([READY, *[Failed(NIC, 1), 0.4] * 20], {}, (1, "nic", 3)),
    "our log holds the cause of a peer's fault": ([READY, printed(OOM), Failed(NIC, 1)], {}, (42, "oom", 0.5)),
    "or an error that was handled": ([READY, printed(OOM, certain=False), Failed(NIC, 1)], {}, (1, "nic", 0.5)),
    "a rank raises and never exits": ([READY, printed(ODD, certain=False), RAISED], {}, (1, "odd", 6.5)),
    "a script recovers from that": (
        [READY, RAISED, 5, Observation(recovered=True), 20, Exited(0)],
        {"engine": "custom"},
        (0, None, 25),
    ),
    "exit 0 hides a crash": ([READY, printed(OOM, crashed=True), Exited(0)], {}, (42, "oom", 0.5)),
    "an early stop": ([READY, Progressed(("stopped", 4, None)), Exited(0)], {}, (42, "stopped_early", 0.5)),
    "start-up is timed from the launch": ([50, READY], {}, (1, "hang", 150.5)),
    "the last pod watches later": ([READY, STEP], {"index": 2}, (1, "hang", 40.5)),
    "a middle pod does not watch": ([READY, STEP, 500, Exited(0)], {"index": 1}, (0, None, 500)),
    "an exit beats a deadline of the same tick": ([READY, STEP, 30, Exited(0)], {}, (0, None, 30)),
}


@pytest.mark.parametrize("name", STORIES)
def test_how_a_story_ends(name):
    story, pod, expected = STORIES[name]
    assert FakeLoop(story, **pod).ending() == expected


@pytest.mark.parametrize(
    ("story", "signals"),
    [
        ([READY, STEP, TERM, TERM], [Signal(signal.SIGTERM, RANKS)]),
        ([READY, Stopping("b")], [Signal(signal.SIGTERM)]),
        ([READY, CLOSING, 0.9], []),
        ([READY, CLOSING, 5], [Signal(signal.SIGKILL, frozenset([8]))]),
        ([READY, TERM, CLOSING, 2], [Signal(signal.SIGTERM)]),
        ([Signalled(signal.SIGUSR1), READY, Signalled(signal.SIGUSR2)], [Signal(signal.SIGUSR2)]),
    ],
)
def test_who_is_signalled(story, signals):
    assert [action for action in FakeLoop(story).actions if isinstance(action, Signal)] == signals


@pytest.mark.parametrize(
    ("story", "sent"),
    [
        ([READY, TERM], [Stopping]),
        ([READY, Stopping("b"), TERM], []),
        ([READY, STEP, printed(ECHO), Exited(1)], [Progressed, Failed]),
        ([READY, Failed(ECHO, 1), printed(ECHO), Exited(1)], []),
    ],
)
def test_what_peers_are_told(story, sent):
    assert [type(action.message) for action in FakeLoop(story).actions if isinstance(action, Send)] == sent


@pytest.mark.parametrize("event", [Exited(1), Failed(NIC, 1), TERM])
def test_a_pod_publishes_as_soon_as_the_attempt_is_over(event):
    loop = FakeLoop([READY, STEP], index=1)
    loop.actions.clear()
    loop.handle(event)
    loop.wait(0.1)
    assert events.Publish() in loop.actions and not loop.machine.exit


def test_stacks_are_kept_for_a_hang_alone():
    assert events.End(keep_stacks=True) in FakeLoop([READY, 101]).actions
    assert events.End(keep_stacks=False) in FakeLoop([READY, Failed(NIC, 1), 1]).actions


@pytest.mark.parametrize(("launcher_code", "code"), [(1, 42), (0, 0)])
def test_a_cause_that_comes_after_the_goodbye_revises_a_failure_but_not_a_success(launcher_code, code):
    loop = FakeLoop([READY, Exited(launcher_code)])
    loop.tenths += 10
    for event in (events.Tick(), Failed(OOM, 42), events.Left()):
        loop.machine.handle(event, loop.now())
    assert loop.machine.exit.code == code


class Fussy(Monitor):
    def __init__(self, pod, now):
        self.steps = []

    def note(self, now, kind, step, total):
        self.steps += [1 / (100 - step)] if step else []

    def findings(self, now, connected):
        return ["a step was made"] * len(self.steps)


def test_a_monitor_may_warn_and_one_that_raises_is_dropped():
    loop = FakeLoop([READY, STEP, 0.1, LAST_STEP, 5, Exited(0)], monitors=[Fussy])
    first, second = (action.text for action in loop.actions if isinstance(action, Log))
    assert first == "warning: a step was made"
    assert second.startswith("warning: Fussy") and "ZeroDivisionError" in second
    assert loop.ending() == (0, None, 5)


HAPPENINGS = [
    item for story, _, _ in STORIES.values() for item in story if not isinstance(item, int | events.NotLaunched)
]


@given(st.lists(st.sampled_from(HAPPENINGS), max_size=12))
def test_any_order_of_events_ends_in_one_exit_with_the_launcher_ended(story):
    loop = FakeLoop([*story, 0.1, TERM, 61])
    kinds = [type(action) for action in loop.actions]
    assert loop.machine.phase is Phase.DONE
    assert kinds.count(events.Launch) == kinds.count(events.End) <= kinds.count(events.Leave) == 1
    assert (loop.machine.exit.code == 0) == (loop.machine.exit.outcome == "succeeded")


def test_a_pod_with_the_same_error_says_so_and_the_verdict_names_the_nodes_that_failed_alike():
    theirs = dataclasses.replace(ODD, evidence="ValueError: rank 9", node="node-2", at=START - 1)
    for evidence, alike in (("ValueError: rank 10", ("node-0",)), ("KeyError: handled", ())):
        ours = printed(dataclasses.replace(ODD, evidence=evidence), certain=False)
        loop = FakeLoop([READY, STEP, ours, Failed(theirs, 1), 10])
        assert (loop.machine.exit.failure.node, loop.machine.exit.alike) == ("node-2", alike)


BAD_KEY = dataclasses.replace(ODD, cause="unrecognised", evidence="KeyError: 'rope_theta'")
PLACED = dataclasses.replace(BAD_KEY, cause="checkpoint_mismatch", kind="fatal")
MINE = printed(BAD_KEY, certain=False)


def theirs(failure):
    return Failed(dataclasses.replace(failure, pod="other", node="other"), 1)


@pytest.mark.parametrize(
    ("story", "code"),
    [
        ([READY, MINE, Exited(1, 0), theirs(BAD_KEY)], 42),
        ([READY, MINE, theirs(BAD_KEY)], 42),
        ([READY, MINE, Exited(1, 0), theirs(ECHO)], 1),
        ([READY, STEP, MINE, Exited(1, 0), theirs(BAD_KEY)], 1),
        ([READY, Progressed(("step", 1, 100)), printed(PLACED), Exited(1, 0)], 1),
    ],
    ids=["on both", "on both, theirs first", "on one", "after a step", "a place, after another pod's step"],
)  # fmt: skip
def test_an_exception_ends_the_run_only_if_the_pods_raise_it_before_the_first_step(story, code):
    assert FakeLoop(story).ending()[0] == code


@pytest.mark.parametrize(
    ("background", "notes", "code"),
    [(True, ["saving", "scheduled"], 1), (True, ["saving", "saved"], 42), (False, ["saving"], 42)],
)
def test_running_out_of_memory_in_a_background_save_earns_a_restart(background, notes, code):
    checkpoint = dataclasses.replace(pod_of().run.checkpoint, async_save=background)
    full = printed(dataclasses.replace(OOM, cause="gpu_out_of_memory"))
    story = [READY, STEP, *(Progressed((kind, 1, None)) for kind in notes), full, Exited(1)]
    assert FakeLoop(story, checkpoint=checkpoint).ending()[0] == code


GOOD_STEP = Progressed(("step", 50, 100))
UNLIMITED = dataclasses.replace(LIMITS, max_restarts=NO_LIMIT)


@pytest.mark.parametrize(
    ("cause", "before", "pod", "code"),
    [
        ("gpu_out_of_memory", [STEP], {}, 42),
        ("gpu_out_of_memory", [GOOD_STEP], {}, 1),
        ("gpu_out_of_memory", [], {"past": Past(progress=Progress(advanced=True))}, 1),
        ("gpu_out_of_memory", [], {"past": Past(began=True, progress=Progress())}, 42),
        ("gpu_out_of_memory", [GOOD_STEP], {"resilience": dataclasses.replace(LIMITS, max_restarts=0)}, 42),
        ("missing_module", [GOOD_STEP], {}, 1),
        ("checkpoint_wrong", [GOOD_STEP], {}, 42),
    ],
)
def test_an_error_that_is_fatal_at_the_start_earns_a_restart_once_the_release_has_trained(cause, before, pod, code):
    error = printed(dataclasses.replace(OOM, cause=cause))
    assert FakeLoop([READY, *before, error, Exited(1)], **pod).ending()[:2] == (code, cause)


TEN_STEPS = [Observation(notes=(("step", number, 100),)) for number in (51, 60)]
BROKEN = printed(dataclasses.replace(OOM, cause="plugin_error"))


@pytest.mark.parametrize(
    ("story", "index", "code", "verdicts"),
    [
        ([BROKEN, Exited(1)], 0, 1, [REFUSED]),
        ([BROKEN, Exited(1)], 1, 1, []),
        ([TEN_STEPS[0], 1, Failed(ODD, 1)], 0, 1, [REFUSED]),
        ([TEN_STEPS[0]], 0, 1, [REFUSED]),
        ([printed(NIC), Exited(1)], 0, 1, []),
        ([TERM], 0, 143, []),
        ([*TEN_STEPS, 1, BROKEN, Exited(1)], 0, 1, [ACCEPTED]),
        ([LAST_STEP, Exited(0)], 0, 0, [ACCEPTED]),
    ],
    ids=["it fails", "on pod 1", "a peer fails", "it hangs", "a fault", "evicted", "it fails later", "the run ends"],
)
def test_a_new_plugin_stays_only_once_it_has_trained(story, index, code, verdicts):
    loop = FakeLoop([READY, *story], index=index, past=Past(tries_plugin=True))
    assert loop.ending()[0] == code
    kinds = [action.entry.kind for action in loop.actions if isinstance(action, events.Journal)]
    assert [kind for kind in kinds if kind in (ACCEPTED, REFUSED)] == verdicts


@pytest.mark.parametrize(("restart", "limits", "code"), [(49, UNLIMITED, 1), (50, UNLIMITED, 42), (50, LIMITS, 1)])
def test_a_check_that_keeps_failing_ends_a_run_whose_restarts_have_no_limit(restart, limits, code):
    pod = {"restart_attempt": restart, "resilience": limits, "past": Past(progress=Progress(restart=40))}
    assert FakeLoop([PreflightDone(NIC)], **pod).ending()[:2] == (code, "nic")


def test_so_does_a_dry_run_that_keeps_failing():
    pod = {"restart_attempt": 10, "resilience": UNLIMITED, "past": Past(progress=Progress()), "dry_run": True}
    assert FakeLoop([READY, Exited(3)], **pod).ending()[0] == 42


@pytest.mark.parametrize("line", [SKIPPING, SCORING_PAIRS])
def test_a_long_skip_or_scoring_is_no_hang_but_a_silence_in_it_is(line):
    skipping = observer.Observer(Records(pod_of(), Redactor({}, ()), 0)).examine(f"{line}20\n".encode())
    assert FakeLoop([READY, STEP, *[20, skipping] * 10]).ending() == (1, "hang", 230.5)
