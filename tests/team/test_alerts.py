"""The webhook and the metrics of real pods; and the webhook client, which the keeper shares."""

import json
import re
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pilothouse.local import container
from pilothouse.values.recipes import request_for
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import LAST_PAUSE, Exit, Failure
from pilothouse_pod.records.checkpoint_records import COUNTERS_FILE, Counters
from pilothouse_pod.records.exit_codes import INTERRUPTED
from pilothouse_pod.records.redaction import WEBHOOK, Redactor
from pilothouse_pod.supervisor.notifier import PER_HOUR, Notifier
from pilothouse_pod.telemetry import webhook
from pilothouse_pod.telemetry.webhook import Alert, BackgroundSender, Webhook, escape_for_chat
from support.commands import chart, cli, free_port
from support.launchers import PRELUDE, Recorder, run_request, run_script
from support.webhooks import SECRET, Hook

SCRIPT = r"""
scrape() {
  python -S -c "import urllib.request as u; print(u.urlopen('http://127.0.0.1:PORT/metrics').read().decode())" 2>&1
}
meet
echo "the hook is $PILOTHOUSE_WEBHOOK_URL"
if [[ $JOB_COMPLETION_INDEX == 0 ]]; then
  until [[ -e $ARTIFACT_DIR/done ]]; do sleep 0.05; done
elif [[ $PILOTHOUSE_RESTART_ATTEMPT == 0 ]]; then
  echo "RuntimeError: CUDA error: uncorrectable ECC error encountered <!channel> <https://evil.example|here>"; exit 1
else
  until step 1; scrape | grep -q '^pilothouse_loss'; do sleep 0.1; done  # the pods have found each other
  for i in $(seq 2 30); do step $i; done
  step 31 | sed s/2.0E+00/9.0E+00/
  until scrape | tee "$ARTIFACT_DIR/metrics.txt" | grep '^pilothouse_loss.* 9$'; do sleep 0.1; done
  touch "$ARTIFACT_DIR/done"
fi
"""


@pytest.mark.slow
def test_one_pod_tells_of_a_restart_a_spike_and_the_success_and_serves_metrics(tmp_path):
    port = free_port()
    with Hook() as hook:
        values = hook.values | {"workload.max_workload_restarts": 1, "metrics.port": port}
        run = run_script(SCRIPT.replace("PORT", str(port)), tmp_path, values)
    assert run.outcome.succeeded and hook.kinds == ["restart", "loss_spike", "succeeded"]
    restart, spike, success = (message["text"] for message in hook.taken)
    assert "gpu_fault" in restart and "‹!channel›" in restart and "https://" not in restart
    assert restart.endswith(f"Next: `pilothouse diagnose {tmp_path}`") and "at step 31" in spike
    assert "with 1 restart" in success and {message["run"] for message in hook.taken} == {"test"}

    samples = dict(re.findall(r'(?m)^pilothouse_(\w+)\{run="test"\} (.*)', (tmp_path / "metrics.txt").read_text()))
    expected = {"step": "31", "loss": "9", "restarts_total": "1", "step_seconds": "0.1"}
    assert {key: samples[key] for key in expected} == expected and 0 < float(samples["goodput_ratio"]) <= 1
    assert "the hook is [redacted]" in run.log()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_real_pod_that_finds_the_time_of_a_pause_tells_of_no_restart(tmp_path, monkeypatch):
    pauses, build = [], container.build

    class Pausing(Recorder):
        def output(self, pod, lines):
            if b"iteration 1/" in lines and not pauses:
                pauses.append(time.time())
                pod.terminate()

    def mount_the_config_map(*given):
        built = build(*given)
        for at in pauses:
            (Path(built.env["PILOTHOUSE_RUNTIME"]).parent / LAST_PAUSE).write_text(f"{at:.3f}")
        return built

    monkeypatch.setattr(container, "build", mount_the_config_map)
    script = "if [[ $PILOTHOUSE_RESTART_ATTEMPT == 0 ]]; then step 1; sleep 600; else step 2; fi"
    with Hook() as hook:
        assert run_script(script, tmp_path, hook.values, Pausing(), pods=1).outcome.succeeded
    assert hook.kinds == ["resumed", "succeeded"] and "0 restarts" in hook.taken[1]["text"]
    assert [each["stopped_for"] for each in cli("report", tmp_path, "--json").json["attempts"]] == ["pause", None]


@pytest.mark.slow
def test_an_endpoint_that_never_answers_changes_no_exit_code(tmp_path):
    asked, released = [], threading.Event()
    with Hook(lambda message: (asked.append(message), released.wait(60), 500)[-1]) as hook:
        run = run_script("step 1; exit 42", tmp_path, hook.values, pods=1)
        released.set()
    assert (run.exit_codes, [message["kind"] for message in asked]) == ([42], ["failed"])
    assert re.search(r"warning: .* webhook", run.console())


@pytest.fixture(scope="module")
def run():
    train = "training.mode=train,training.data.allowMock=true,artifacts.bucket=logs"
    return chart(train, "workload.max_workload_restarts=10").run


@pytest.fixture
def attempt(run, tmp_path, monkeypatch):
    """Starts the notifier of a pod, after an attempt that left `before`."""
    with Hook() as hook:
        monkeypatch.setenv(WEBHOOK, hook.url)

        def start(before=None, index=0, number=0, nodes=("a", "b"), last_pause=0.0):
            if before:
                folder = tmp_path / "pods/workload-0000/2026"
                folder.mkdir(parents=True, exist_ok=True)
                (folder / COUNTERS_FILE).write_bytes(jsonform.dump(before))
            place = {"stage": run.stages[0], "index": index, "restart_attempt": number, "nodes": lambda: nodes}
            pod = SimpleNamespace(run=run, started_at=time.time(), jobset_uid="u", last_pause=last_pause, **place)
            notifier = Notifier(pod, SimpleNamespace(say=pytest.fail, redactor=Redactor({})), str(tmp_path))
            notifier.start()
            assert notifier._reader.wait(30)
            return notifier

        def told(notifier):
            notifier._sender.wait(30)
            return [(message["kind"], message["text"]) for message in hook.taken]

        yield SimpleNamespace(start=start, told=told)


@pytest.mark.parametrize(
    ("before", "number", "expected"),
    [
        (Counters(release="u", code=INTERRUPTED), 0, "an eviction or a preemption"),
        (Counters(release="u"), 1, "pod 0 vanished"),
        (Counters(release="u", code=1, told=True), 2, "pod 0 vanished"),
        (Counters(release="u", code=1, told=True), 1, None),
        (Counters(release="an earlier one", code=INTERRUPTED), 0, None),
    ],
)
def test_a_restart_that_no_pod_could_tell_is_told_once_by_the_next(attempt, before, number, expected):
    told = attempt.told(attempt.start(before, number=number))
    assert [(kind, expected in text) for kind, text in told] == [("restart", True)] * bool(expected)


@pytest.mark.parametrize(("age_s", "expected"), [(10, "gpus_missing on node n5"), (9000, "an eviction")])
def test_a_pod_that_failed_before_it_joined_is_found_to_be_the_cause(attempt, tmp_path, age_s, expected):
    failure = Failure(cause="gpus_missing", kind="fault", summary="s", node="n5")
    (folder := tmp_path / "pods/workload-0005/2026").mkdir(parents=True)
    ended = Exit(outcome="failed", code=1, finished_at=time.time() - age_s, failure=failure)
    (folder / "exit.json").write_bytes(jsonform.dump(ended))
    notifier = attempt.start(Counters(release="u", code=INTERRUPTED), number=1)
    ((_, text),) = attempt.told(notifier)
    assert expected in text and notifier.progress.counters().free_restarts == (expected == "an eviction")


def test_a_swap_is_told_once_the_run_trains_on_the_new_node(attempt):
    notifier = attempt.start(Counters(release="u", code=1, told=True, nodes=("a", "b")), number=1, nodes=("a", "c"))
    notifier.check_node_swap()
    assert attempt.told(notifier) == []
    notifier.progress.note(time.monotonic(), "step", 7, None)
    for _ in range(2):
        notifier.check_node_swap()
    ((kind, text),) = attempt.told(notifier)
    assert (kind, "c in place of b" in text) == ("node_swap", True)


@pytest.mark.parametrize(
    ("code", "known_pause", "number", "kinds", "restarts"),
    [
        (INTERRUPTED, 0, 0, ["resumed"], 0),
        (INTERRUPTED, 0, 1, ["resumed"], 0),  # JobSet has counted the pause as a restart
        (INTERRUPTED, 5, 1, ["restart", "node_swap"], 1),  # an eviction, some time after a pause
        (None, 0, 0, ["restart", "node_swap"], 1),  # pod 0 was killed before it could save
    ],
)
def test_a_pause_is_no_restart_and_the_nodes_after_it_no_swap(attempt, code, known_pause, number, kinds, restarts):
    before = Counters(release="u", code=code, last_pause=known_pause, nodes=("a", "b"))
    notifier = attempt.start(before, number=number, nodes=("c", "d"), last_pause=5)
    notifier.progress.note(time.monotonic(), "step", 7, None)
    notifier.check_node_swap()
    assert [kind for kind, _ in attempt.told(notifier)] == kinds
    assert json.loads(notifier.files()[COUNTERS_FILE])["restarts"] == restarts


def test_each_kind_has_its_own_limit_which_outlasts_a_restart_and_spares_the_end(attempt):
    sent = {"stall": [time.time() - 4000] + [time.time()] * (PER_HOUR - 1), "failed": [time.time()] * PER_HOUR}
    notifier = attempt.start(Counters(release="u", code=1, told=True, sent=sent), number=1)
    for kind in ("stall", "stall", "stall", "slowdown"):
        notifier.on_log_line(f"warning: {kind} at step 5: it took long")
    notifier.ended(
        Exit(outcome="failed", code=42, finished_at=0, failure=Failure(cause="c", kind="fatal", summary="s"))
    )
    told = attempt.told(notifier)
    assert [kind for kind, _ in told] == ["stall", "slowdown", "failed"] and f"limit of {PER_HOUR}" in told[0][1]
    assert len(json.loads(notifier.files()[COUNTERS_FILE])["sent"]["stall"]) == PER_HOUR


@pytest.mark.parametrize(("lost", "number", "kinds"), [(0, 10, ["failed"]), (0, 3, []), (7, 10, [])])
def test_the_last_pod_speaks_only_if_pod_0_is_lost_for_good(attempt, lost, number, kinds):
    notifier = attempt.start(index=63, number=number)
    failure = Failure(cause="peer_lost", kind="fault", summary="s", pod=f"x-workload-0-{lost}-abcde")
    notifier.ended(Exit(outcome="failed", code=1, finished_at=0, failure=failure))
    assert [kind for kind, _ in attempt.told(notifier)] == kinds


ALERT = Alert(run="r", kind="stall", what="has stalled.", next_command="status r")


def test_a_chat_that_takes_only_text_gets_that_from_then_on():
    asked = []
    with Hook(lambda message: (asked.append(message), 200 if list(message) == ["text"] else 400)[1]) as hook:
        client = Webhook(hook.url)
        assert [client.post(ALERT), client.post(ALERT)] == [None, None]
    assert (len(asked), hook.taken) == (3, [{"text": ALERT.text}] * 2)


def test_no_delivery_error_quotes_the_url():
    with Hook(lambda message: 404) as hook:
        assert Webhook(hook.url).post(ALERT).reason == "HTTP 404"
    for url in (hook.url, SECRET, f"file:///{SECRET}", f"http://127.0.0.1:x/{SECRET}", f"{hook.url} x"):
        assert SECRET not in Webhook(url).post(ALERT).reason


@pytest.mark.parametrize(
    ("answers", "delivered"), [([429, 503, 200], True), ([503, 503, 503], False), ([404], False), ([400, 400], False)]
)
def test_only_a_temporary_error_is_tried_again(answers, delivered, monkeypatch):
    monkeypatch.setattr(webhook, "RETRY_WAITS_S", (0.01, 0.01))
    left, warnings = [*answers, "unused"], []
    with Hook(lambda message: left.pop(0)) as hook:
        sender = BackgroundSender(Webhook(hook.url), warnings.append)
        sender.send(ALERT)
        sender.wait(30)
    assert left == ["unused"]
    assert (len(hook.taken), len(warnings)) == ((1, 0) if delivered else (0, 1))


@given(st.text(st.sampled_from("<>@!#&`*|:/.\n\r\x1b\u202e ab1"), max_size=30))
@example("<!channel> <@U1> <users/all> @here <http://a.b|c> www.evil.com me@evil.com 10.0.0.1 ftp://a")
def test_text_from_a_log_holds_no_mention_link_or_markup(text):
    made = escape_for_chat(text)
    assert made.replace("\u2060", "").isprintable()
    assert not re.search(r"[<>@&`*|]|\w://|\w\.[a-z]|\d\.\d+\.\d", made)


def test_numbers_stay_readable():
    assert escape_for_chat("loss 2.5 at 12:30, 1.5e-4") == "loss 2.5 at 12:30, 1.5e-4"


@pytest.mark.slow
def test_each_stage_counts_its_own_attempts_and_a_restart_of_training_runs_no_other_again(tmp_path):
    class Stages(Recorder):
        def started(self, stage, attempt, pods):
            super().started(stage, attempt, pods)
            starts.append((stage, attempt))
            if (stage, attempt) == ("data", 0):
                pods[0].kill()

    starts, script = [], PRELUDE + "step 1; exit $((PILOTHOUSE_RESTART_ATTEMPT == 0))"
    values = {"training.task": "sft", "workload.gpus": 1, "workload.max_workload_restarts": 1}
    values |= {"workload_launcher": script, "checks.earlyStop": False}
    with Hook() as hook:
        run = run_request(request_for("smoke", "local").with_values(values | hook.values), tmp_path, Stages())
    assert starts == [("import", 0), ("data", 0), ("data", 1), ("train", 0), ("train", 1)]
    assert (run.outcome.succeeded, run.outcome.restarts) == (True, 2)
    assert hook.kinds == ["restart", "restart", "succeeded"] and "2 restarts" in hook.taken[-1]["text"]
