"""When the keeper sends an alert about a run, on objects in memory."""

import time
from types import SimpleNamespace
from unittest import mock

import pytest

from pilothouse_keeper.notifier import PER_HOUR, REMIND_S, RETRY_S, KeeperNotifier
from pilothouse_keeper.objects import ADMISSION_GATE, RELEASE, stamp
from pilothouse_keeper.repairs import Repair
from pilothouse_keeper.run_alerts import AlertLimits, alerts_due
from pilothouse_keeper.runs import View
from pilothouse_pod.telemetry import webhook
from support import racks
from support.webhooks import SECRET, Hook

NOW = 1_800_000_000
NO_IMAGE = {"state": {"waiting": {"reason": "ImagePullBackOff", "message": "<!here> no such image"}}}


def pod(age_s, status=None, index=0, **options):
    made = racks.pod("k0", index, NOW - age_s, **options)
    return made | {"status": status or made["status"]}


def waiting(age_s, **options):
    return pod(age_s, {"phase": "Pending", "containerStatuses": [NO_IMAGE]}, **options)


def workload(kind, age_s, reason="", message="", **spec):
    made = racks.workload(["k0"])
    state = {"type": kind, "status": "True", "reason": reason, "message": message}
    status = {"conditions": [state | {"lastTransitionTime": stamp(NOW - age_s)}]}
    return made | {"spec": made["spec"] | {"ours": True} | spec, "status": status}


def view(*objects):
    pods, workloads = ([each for each in objects if each["kind"] == kind] for kind in ("Pod", "Workload"))
    return View(nodes={}, pods=pods, gone=[], workloads=workloads)


@pytest.mark.parametrize(
    ("objects", "kind"),
    [
        ([waiting(1300)], "stuck"),
        ([waiting(1100)], None),
        ([workload("Evicted", 1300)], "stuck"),
        ([workload("Evicted", 1100)], None),
        ([workload("Evicted", 1300, ours=False)], None),
        ([workload("QuotaReserved", 90000)], None),  # it waits for its first turn
        ([workload("Evicted", 5, message="The workload is deactivated", active=False)], None),  # a pause
        ([workload("Evicted", 5, message="deactivated due to exceeding the time", active=False)], "failed"),
        ([workload("Finished", 20, "Failed")], "failed"),
        ([workload("Finished", 20, "Failed"), pod(99, racks.failed(NOW - 20, "gpu_fault", "k0"))], None),
        ([workload("Finished", 20, "Failed"), pod(99, racks.failed(NOW - 20, "gpu_fault", "k0"), index=5)], "failed"),
        ([workload("Finished", 20, "Failed"), pod(99, racks.failed(NOW - 20, "peer_lost", "k0"), index=5)], None),
        ([workload("Finished", 900, "Failed")], None),
        ([workload("Finished", 20, "Succeeded")], None),
    ],
)
def test_it_alerts_only_for_a_run_that_cannot_do_so_itself(objects, kind):
    assert [each.kind for each in alerts_due(view(*objects), AlertLimits(), {}, NOW)] == ([kind] if kind else [])


@pytest.mark.parametrize(("reason", "lost"), [("Deactivated", False), ("Preempted", True)])
def test_a_run_that_waits_after_a_pause_is_not_said_to_have_lost_its_nodes(reason, lost):
    evicted = workload("Evicted", 1300, reason)
    evicted["status"]["conditions"].append({"type": "Admitted", "status": "False"})
    (alert,) = alerts_due(view(evicted), AlertLimits(), {}, NOW)
    assert ("lost" in alert.what) == lost


def test_a_phase_that_was_paused_long_before_its_turn_is_not_stuck_when_that_comes():
    assert not list(alerts_due(view(workload("Evicted", 900_000, "Deactivated")), AlertLimits(), {}, NOW))


def test_the_stages_of_a_release_are_one_run_and_one_that_waits_its_turn_is_not_stuck():
    data, export = waiting(1300, run="x-data"), workload("Finished", 20, "Failed", release="x")
    data["metadata"]["labels"][RELEASE], export["metadata"]["name"] = "x", "x-export"
    imported, gated = workload("Finished", 20, "Succeeded", release="x"), workload("Evicted", 9000, release="x")
    gated["metadata"]["annotations"] = {ADMISSION_GATE: "pilothouse.dev/chain"}
    alerts = list(alerts_due(view(data, export, imported, gated), AlertLimits(), {}, NOW))
    assert [(each.run, each.kind) for each in alerts] == [("x", "stuck"), ("x", "failed")]
    assert ("data" in alerts[0].what, "export" in alerts[1].what) == (True, True)


@pytest.mark.parametrize(("age_s", "kinds"), [(170, []), (190, ["stuck"])])
@pytest.mark.parametrize("waits", [True, False])
def test_a_swap_that_does_not_happen_is_reported_within_minutes(waits, age_s, kinds):
    admitted, dead = racks.workload(["k0", "k1"]), racks.node("k1")
    admitted["status"]["unhealthyNodes"] = [{"name": "k1"}]
    dead["status"] = racks.ready("Unknown", stamp(NOW - age_s))
    cluster = View(nodes={"k1": dead}, pods=[racks.gated(pod(age_s)) if waits else pod(age_s)], workloads=[admitted])
    alerts = list(alerts_due(cluster, AlertLimits(), {}, NOW))
    assert [each.kind for each in alerts if "k1" in each.detail] == kinds


@pytest.fixture
def hook(tmp_path):
    with Hook() as hook:
        hook.file = tmp_path / "url"
        hook.file.write_text(hook.url + "\n")
        yield hook


def test_an_alert_is_sent_once_and_again_hours_later_or_if_it_was_not_taken(hook, caplog):
    notifier, cluster = (
        KeeperNotifier(None, ("team",), AlertLimits(), hook.file),
        view(waiting(1300), waiting(1300, namespace="b", run="y")),
    )
    hook.answer = lambda message: 503
    notifier.check(cluster, NOW)
    hook.answer = lambda message: 200
    counts = [(notifier.check(cluster, NOW + s), len(hook.taken))[1] for s in (5, RETRY_S, 3600, RETRY_S + REMIND_S)]
    assert counts == [0, 1, 1, 2] and "HTTP 503" in caplog.text and SECRET not in caplog.text
    assert hook.taken[0]["text"].endswith("ImagePullBackOff ‹!here› no such image\nNext: `pilothouse status x -n team`")
    assert b'run_in_trouble{run_namespace="team",run="x",kind="stuck"} 1' in notifier.exposition()
    many = view(*(waiting(1300, run=f"r{i}") for i in range(50)))
    counts = [(notifier.check(many, NOW + 10 * REMIND_S + 5 * i), len(hook.taken) - 2)[1] for i in range(40)]
    assert (counts[:3], counts[-1]) == ([1, 2, 3], PER_HOUR)


def test_a_redirect_is_no_delivery(hook):
    hook.answer, hook.headers = lambda message: 302, {"Location": hook.url}
    notifier = KeeperNotifier(None, (), AlertLimits(), hook.file)
    notifier.check(view(waiting(1300)), NOW)
    assert b"pilothouse_keeper_undelivered_messages_total 1\n" in notifier.exposition()


def test_what_happened_once_is_kept_for_as_long_as_the_webhook_asks(hook):
    hook.answer, hook.headers = lambda message: 429, {"Retry-After": "300"}
    notifier, failed = KeeperNotifier(None, (), AlertLimits(), hook.file), view(workload("Finished", 20, "Failed"))
    notifier.on_repair(Repair("PodFreed", "Freed.", racks.node("k0"), view(pod(9)).runs[0]))
    notifier.on_repair(Repair("ProbeFailed", "It stays.", racks.node("k1")))
    notifier.check(failed, NOW)
    hook.answer = lambda message: 200
    counts = [(notifier.check(view(), NOW + s), len(hook.taken))[1] for s in (299, 300, 305, 310, 315)]
    assert (counts, sorted(hook.kinds)) == ([0, 1, 2, 3, 3], ["failed", "node_repair", "node_repair"])
    assert "k1 needs attention. It stays.\nNext: `pilothouse nodes`" in [message["text"] for message in hook.taken]


@pytest.mark.parametrize(
    ("header", "wait_s"),
    [
        ("7", 7),
        ("9" * 400, 3600),
        ("Fri, 31 Dec 2100 23:59:59 GMT", 3600),
        ("Sat, 01 Jan 2000 00:00:00 GMT", 1),
        ("soon", 1),
    ],
)
def test_a_pods_sender_honours_retry_after_too(hook, monkeypatch, header, wait_s):
    answers, waits = [429, 200], []
    hook.answer, hook.headers = lambda message: answers.pop(0), {"Retry-After": header}
    monkeypatch.setattr(webhook, "time", SimpleNamespace(sleep=waits.append, time=time.time, monotonic=time.monotonic))
    sender = webhook.BackgroundSender(webhook.Webhook(hook.url), print)
    sender.send(webhook.Alert(run="x", kind="failed", what="has failed.", next_command="diagnose x"))
    sender.wait(30)
    assert (waits, hook.kinds) == ([wait_s], ["failed"])


@pytest.mark.parametrize(("last_line", "kinds"), [(NOW - 3700, ["silent"]), (NOW - 3500, []), (OSError(), [])])
def test_a_run_is_silent_only_if_its_log_says_so(hook, last_line, kinds):
    api = SimpleNamespace(last_line_at=mock.Mock(side_effect=[last_line]))
    notifier, cluster = KeeperNotifier(api, (), AlertLimits(), hook.file), view(pod(9000))
    for later_s in (0, 5):
        notifier.check(cluster, NOW + later_s)
    assert hook.kinds == kinds


def test_a_run_that_prints_just_after_it_was_asked_is_not_silent(hook):
    api = SimpleNamespace(last_line_at=mock.Mock(side_effect=[NOW - 3590, NOW + 10]))
    notifier, cluster = KeeperNotifier(api, (), AlertLimits(), hook.file), view(pod(9000))
    for later_s in (0, 20):
        notifier.check(cluster, NOW + later_s)
    assert hook.kinds == []
