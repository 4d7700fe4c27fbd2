"""The keeper's alerts and metrics, about runs that cannot report for themselves. No repair waits for these threads."""

import contextlib
import logging
import queue
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from pilothouse_keeper import records
from pilothouse_keeper.api import Api
from pilothouse_keeper.objects import Object, name_of
from pilothouse_keeper.repairs import Repair
from pilothouse_keeper.run_alerts import (
    FAILED,
    REPAIR,
    SILENT,
    STUCK,
    AlertLimits,
    RunAlert,
    about,
    alerts_due,
    printers,
)
from pilothouse_keeper.runs import View
from pilothouse_pod.telemetry import metrics
from pilothouse_pod.telemetry.webhook import Alert, DeliveryError, Webhook, escape_for_chat, in_last_hour

CHECK_EVERY_S = 5
RETRY_S = 30
PER_HOUR = 30  # messages, for all runs together
REMIND_S = 6 * 3600
KEEP_S = 2 * 3600  # how long a message about a repair or a failure is tried
# The least time between two messages of a kind about one run. One dead node takes several repairs.
_REPEAT_AFTER_S = {STUCK: REMIND_S, SILENT: REMIND_S, FAILED: 60, REPAIR: 600}
_NEXT_COMMAND = {STUCK: "status", SILENT: "stacks", FAILED: "diagnose", REPAIR: "status"}
_REPORTED_REPAIRS = ("Quarantined", "PodFreed", "PodEvicted", "AdmissionGivenUp", "WorkloadRenewed", "ProbeFailed")
_READ_LOG_EVERY_S = 60  # of a pod that seems silent
_Key = tuple[str, str, str]  # an alert's kind, namespace and run
log = logging.getLogger(__name__)


class KeeperNotifier:
    def __init__(self, api: Api, namespaces: tuple[str, ...], limits: AlertLimits, url_file: Path | None) -> None:
        """`url_file` is read again for each message. Without one, it sends nothing and reads no pod's log."""
        self._api, self._namespaces, self._limits, self._url_file = api, namespaces, limits, url_file
        self._view: View | None = None
        self._current: list[RunAlert] = []
        self._new_repairs: queue.Queue[RunAlert] = queue.Queue(100)
        self._repair_counts: Counter[str] = Counter()
        self._quiet_until: dict[_Key, float] = {}
        self._unsent: dict[_Key, tuple[float, RunAlert]] = {}  # about what happened once, with its time
        self._not_before = 0.0
        self._last_refused: _Key | None = None
        self._sent_at: list[float] = []
        self._undelivered = 0
        # Both by the pod's UID.
        self._last_line_at: dict[str, float] = {}
        self._next_log_read: dict[str, float] = {}

    def on_repair(self, repair: Repair) -> None:
        self._repair_counts[repair.reason] += 1
        if repair.reason not in _REPORTED_REPAIRS:
            return
        if repair.run:
            run_alert = about(repair.run, REPAIR, "has a bad node.", repair.message)
        else:
            run_alert = RunAlert(REPAIR, "", name_of(repair.node), "needs attention.", repair.message)
        with contextlib.suppress(queue.Full):
            self._new_repairs.put_nowait(run_alert)

    def run_forever(self, view_at: Callable[[float], View | None]) -> None:
        while True:
            try:
                self.check(view_at(time.time()), time.time())
            except Exception:
                log.exception("could not check for stuck runs")
                time.sleep(RETRY_S)
            time.sleep(CHECK_EVERY_S)

    def check(self, view: View | None, now: float) -> None:
        """Sends the alerts that are due. `view` is None while the API server is away."""
        self._view = view
        if view:
            if self._url_file:
                self._read_log_times(view, now)
            found = alerts_due(view, self._limits, self._last_line_at, now)
            self._current = [run_alert for run_alert in found if self._covers(run_alert.namespace)]
        if self._url_file:
            self._send_next(self._url_file, now)

    def _covers(self, namespace: str) -> bool:
        return not self._namespaces or namespace in self._namespaces

    def _read_log_times(self, view: View, now: float) -> None:
        self._next_log_read = {uid: at for uid, at in self._next_log_read.items() if at > now}
        times = {}
        for run in view.runs:
            if self._covers(run.namespace):
                for pod in printers(run):
                    times[pod["metadata"]["uid"]] = self._log_time(run.namespace, pod, now)
        self._last_line_at = {uid: at for uid, at in times.items() if at}

    def _log_time(self, namespace: str, pod: Object, now: float) -> float:
        """When the pod last printed, or 0 if that is unknown. The log is read only if the pod may be silent by now."""
        uid, silent_after_s = pod["metadata"]["uid"], self._limits.silent_after_s
        at = self._last_line_at.get(uid, 0)
        if now - at <= silent_after_s or uid in self._next_log_read:
            return at
        try:
            at = self._api.last_line_at(namespace, name_of(pod))
        except (OSError, ValueError):
            at = 0
        # A pod that is not silent yet gets no pause, or this answer could age into a false alert before the next read.
        if now - at > silent_after_s:
            self._next_log_read[uid] = now + _READ_LOG_EVERY_S
        return at

    def _send_next(self, url_file: Path, now: float) -> None:
        """At most one message for each check, since chat services take about one a second."""
        self._quiet_until = {key: until for key, until in self._quiet_until.items() if until > now}
        self._sent_at = in_last_hour(self._sent_at, now)
        self._unsent = {key: entry for key, entry in self._unsent.items() if now - entry[0] < KEEP_S}
        repairs = [self._new_repairs.get() for _ in range(self._new_repairs.qsize())]
        for passing in (*repairs, *(each for each in self._current if each.kind == FAILED)):
            if _key(passing) not in self._quiet_until:
                self._unsent.setdefault(_key(passing), (now, passing))
        due = [each for _, each in self._unsent.values()]
        due += [each for each in self._current if _key(each) not in self._quiet_until]
        if not due or now < self._not_before or len(self._sent_at) >= PER_HOUR:
            return
        # A message that the webhook refuses must not hold up the others.
        run_alert = next((each for each in due if _key(each) != self._last_refused), due[0])
        key, error = _key(run_alert), _post(url_file, run_alert)
        if error:
            self._undelivered += 1
            self._not_before, self._last_refused = now + max(RETRY_S, error.retry_after_s), key
            log.warning(
                "the webhook did not accept the %s message about %s (%s)", run_alert.kind, run_alert.run, error.reason
            )
        else:
            self._sent_at.append(now)
            self._quiet_until[key] = now + _REPEAT_AFTER_S[run_alert.kind]
            self._unsent.pop(key, None)

    def exposition(self) -> bytes:
        """The text for /metrics."""
        view, families = self._view, []

        def add(name: str, help_text: str, *samples: metrics.Sample) -> None:
            families.append(metrics.family(f"pilothouse_keeper_{name}", help_text, samples))

        add("following", "1 while its copy of the cluster is current, so that it can act.", ({}, int(bool(view))))
        if view:
            add(
                "runs",
                "Runs that have pods.",
                ({}, len({(run.namespace, run.release) for run in view.runs if run.pods})),
            )
            quarantined = sum(map(records.is_quarantined, view.nodes.values()))
            add("nodes_quarantined", "Nodes in quarantine, whoever put them there.", ({}, quarantined))
            add("nodes_not_ready", "Nodes of the whole cluster that are not ready.", ({}, view.down))
        counts = dict.fromkeys(_REPORTED_REPAIRS, 0) | self._repair_counts
        by_reason = [({"reason": reason}, count) for reason, count in counts.items()]
        add("repairs_total", "Repairs that it has made, by the Event's reason.", *by_reason)
        lasting = sorted({(each.namespace, each.run, each.kind) for each in self._current if each.kind != FAILED})
        by_run = [({"run_namespace": namespace, "run": run, "kind": kind}, 1) for namespace, run, kind in lasting]
        add("run_in_trouble", "1 for each run that is stuck or silent.", *by_run)
        add("undelivered_messages_total", "Posts that the webhook did not accept.", ({}, self._undelivered))
        return "".join(families).encode()


def _key(run_alert: RunAlert) -> _Key:
    return run_alert.kind, run_alert.namespace, run_alert.run


def _post(url_file: Path, run_alert: RunAlert) -> DeliveryError | None:
    try:
        url = url_file.read_text()
    except (OSError, ValueError):
        return DeliveryError("its Secret or key is missing, or is not text")
    command = f"{_NEXT_COMMAND[run_alert.kind]} {escape_for_chat(run_alert.run)} -n {run_alert.namespace}"
    if not run_alert.namespace:
        command = "nodes"
    alert = Alert(
        run=run_alert.run, kind=run_alert.kind, what=run_alert.what, detail=run_alert.detail, next_command=command
    )
    return Webhook(url).post(alert)
