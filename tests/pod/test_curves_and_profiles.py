"""Which curve a run writes to, how its files are published, and what a profile does to the checks and monitors."""

import json
from dataclasses import replace

import pytest

from pilothouse.report.build import report_for
from pilothouse_pod.checkpoints import continuity
from pilothouse_pod.checkpoints.resume_point import PassedProfileError
from pilothouse_pod.engines.curves import writing
from pilothouse_pod.records import profile_requests
from pilothouse_pod.records.artifact_format import StartId
from pilothouse_pod.records.curve_points import SPOOL
from pilothouse_pod.records.log_lines import Incident, profiled_in, profiling_line
from pilothouse_pod.records.profile_requests import Trace
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.spec.run import Phase, Profile
from pilothouse_pod.supervisor import events, messages
from pilothouse_pod.supervisor.machine import Machine
from pilothouse_pod.supervisor.monitors.observer import Observer
from pilothouse_pod.supervisor.monitors.slowness import PaceMonitor
from pilothouse_pod.supervisor.monitors.watchdog import Watchdog
from pilothouse_pod.telemetry.pod_log import PodLog
from pilothouse_pod.telemetry.pod_records import Records
from pilothouse_pod.telemetry.publisher import Publisher
from support.checkpoint_folders import Trained
from support.made_runs import two_pods, write_attempt
from support.pods import pod_of


def begun(folder, mode="train", phase=None, **checkpoint):
    made = Trained(folder, **checkpoint)
    made.run = replace(made.run, mode=mode, phase=phase or Phase())
    made.begin()
    return made


def experiment(made):
    return made.store.ledger().experiment


def test_a_run_keeps_its_curve_and_another_folder_or_a_new_benchmark_has_its_own(tmp_path):
    run, benchmark = begun(tmp_path / "run"), begun(tmp_path / "benchmark", "benchmark")
    first, of_benchmark = experiment(run), experiment(benchmark)
    run.begin("before any save")
    run.save(10, 20).begin("a rollback", step=10, rollback_id="r")
    benchmark.begin()
    assert (experiment(run), experiment(benchmark)) == (first, of_benchmark)
    benchmark.begin("again")
    branch = begun(tmp_path / "branch", load_from=str(run.folder), branch=True)
    assert len({each.id for each in (first, of_benchmark, experiment(benchmark), experiment(branch))} - {""}) == 4


def test_one_phase_goes_on_with_its_parents_curve_and_its_steps_follow(tmp_path):
    def phase(name, parent="", key="load_from", **fields):
        folder = str(tmp_path / parent) if parent else ""
        place = Phase(name=name, parent=parent, parent_folder=folder, folder=str(tmp_path), **fields)
        made = begun(tmp_path / name, phase=place, **{key: folder})
        made.begin()
        return experiment(made.save(30))

    found = [
        phase("main"),
        phase("side", "main", is_side=True),
        phase("side-chat", "side", "pretrained", is_side=True),
        phase("chat", "main", "pretrained"),
        phase("longer", "chat"),
        phase("dpo", "longer", "pretrained"),
        phase("added", "main"),
    ]
    assert [(each.branch, each.step_offset) for each in found] == [
        *(("", 0), ("side", 0), ("side", 30)),
        *(("", 30), ("", 30), ("", 60), ("added", 0)),
    ]
    assert len({(each.id, each.branch) for each in found}) == len({each.id for each in found}) == 3


def test_a_ledger_from_before_curves_gets_one_and_its_old_window_stops_nothing(tmp_path):
    run = begun(tmp_path).save(10)
    file = tmp_path / ".pilothouse/run.json"
    stored = json.loads(file.read_text())
    file.write_text(json.dumps({key: stored[key] for key in stored.keys() - {"experiment", "profile"}}))
    run.run = replace(run.run, profile=Profile(nsys=True))
    assert run.begin().step == 10 and experiment(run).id


def test_only_what_is_new_in_a_segment_is_written_and_an_open_reader_sees_it(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SEGMENT_BYTES", 10)
    files = writing.Segments(tmp_path / SPOOL / "tensorboard", "events.{}", b"<")
    start, log = StartId(0.0, "workload", 0, "job", "pod"), PodLog(Redactor({}), tmp_path / "log")
    publisher = Publisher(tmp_path / "out/phases/a", start, log, tmp_path / "output", dict, curves=tmp_path / "out")
    files.write(b"one")
    publisher._publish(last=False)
    (first,) = (tmp_path / "out/tensorboard").iterdir()
    with first.open("rb", buffering=0) as reader:
        assert reader.read() == b"<one"
        files.write(b"twothree")
        publisher._publish(last=False)
        assert reader.read() == b"twothree"
    first.write_bytes(b"not touched")
    files.write(b"four")
    publisher._publish(last=True)
    assert [path.read_bytes() for path in sorted(first.parent.iterdir())] == [b"not touched", b"<four"]


def test_the_last_pod_publishes_its_curves_at_a_save():
    now, saved = events.Now(0, 0, True), messages.Progressed(("saved", 10, None))
    actions = [Machine(pod_of(index, tensorboard=True), now).handle(saved, now) for index in (1, 2)]
    assert actions == [[], [events.Publish()]]


def test_a_new_window_that_has_passed_is_refused_but_never_stops_a_restart_or_an_update(tmp_path):
    run = Trained(tmp_path)
    run.run = replace(run.run, profile=Profile(nsys=True))
    run.begin()
    assert run.save(10).begin("another release").step == 10
    before, run.run = run.run, replace(run.run, profile=Profile(pytorch=True, start_step=8, end_step=9))
    assert list(continuity.obstacles_in_place(before, run.run, 10))
    assert not list(continuity.obstacles_in_place(before, run.run, 8))
    with pytest.raises(PassedProfileError):
        run.begin()
    for _ in range(2):
        run.begin(change_id="an update")
        assert run.store.ledger().profile_delay == 2
        run.save(20)


def notes_of(first, last):
    observer = Observer(Records(pod_of(), Redactor({}), 0))
    return observer.examine(f"[pilothouse] {profiling_line(first, last)}\n".encode()).notes


@pytest.mark.parametrize("announced", [True, False])
def test_slow_traced_steps_are_no_hang_or_stall(announced):
    watchdog, pace, now, hung, found = Watchdog(pod_of().run, 0), PaceMonitor(pod_of(), 0), 0, [], []
    for step in range(1, 41):
        for note in notes_of(20, 22) if announced and step == 20 else ():
            watchdog.note(now, *note)
            pace.note(now, *note)
        now += {20: 20, 21: 20, 22: 400, 23: 20, 30: 400}.get(step, 1)
        hung += [step] if watchdog.overdue(now) else []
        for monitor in (watchdog, pace):
            monitor.note(now, "step", step, 100)
        found += [each.step for each in pace.findings(now, True) if isinstance(each, Incident)]
    assert (hung, found) == (([30], [30]) if announced else ([22], [20, 22, 30]))


def test_the_report_leaves_out_steps_that_another_pod_traced(tmp_path):
    now = events.Now(0, 0, True)
    (said,) = Machine(pod_of(), now).handle(messages.Progressed(*notes_of(20, 22)), now)
    assert profiled_in(f"[pilothouse] {said.text}".encode()) == [(20, 22)]
    write_attempt(tmp_path, two_pods(), range(1, 41))
    before = report_for(str(tmp_path)).steady.steps
    with next(tmp_path.glob("pods/*-0000/*/log-000000.txt")).open("a") as log:
        print(f"2026-01-01T00:00:00.000Z [pilothouse] {said.text}", file=log)
    assert report_for(str(tmp_path)).steady.steps == before - 4


def test_a_request_needs_a_rank_that_trains_and_keeps_out_a_second(tmp_path):
    def ask(name):
        return profile_requests.ask(tmp_path, Trace(id=name, steps=1), 0).state

    assert ask("early") == "failed"
    (folder := profile_requests.folder_for(tmp_path, 0)).mkdir(parents=True)
    assert [ask("first"), ask("second"), ask("first")] == ["waiting", "busy", "waiting"]
    profile_requests.end(folder, Trace(id="first", state="written"))
    assert [ask("third"), ask("first")] == ["waiting", "written"]
