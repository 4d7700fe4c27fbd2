"""The keeper speaks for runs that cannot, to its webhook and as metrics, from threads that no repair waits for."""

import contextlib
import logging
import queue
import time
from collections import Counter
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pilothouse_keeper import records, webhook
from pilothouse_keeper.api import Api
from pilothouse_keeper.objects import name_of
from pilothouse_keeper.repairs import Repair
from pilothouse_keeper.run_alerts import FAILED, REPAIR, SILENT, STUCK, Patience, Trouble, printers, troubles
from pilothouse_keeper.runs import View

LOOK_S = 5
REMIND_S = 6 * 3600  # of a trouble that lasts
REPAIRS_S = 600  # between two messages about one run's repairs, of which one dead node takes several
RETRY_S = 30
PER_HOUR = 30  # messages in all
_WORTH_TELLING = ("Quarantined", "PodFreed", "PodEvicted", "AdmissionGivenUp")
log = logging.getLogger(__name__)


class KeeperNotifier:
    def __init__(self, api: Api, namespaces: tuple[str, ...], patience: Patience, url_file: Path | None) -> None:
        """Runs' logs are looked at only with a `url_file`, which is read anew for each message."""
        self._api, self._namespaces, self._patience, self._url_file = api, namespaces, patience, url_file
        self._news: queue.Queue[Trouble] = queue.Queue(100)
        self._quiet_until: dict[tuple[str, str, str], float] = {}
        self._sent: list[float] = []
        self._last_line_at: dict[str, float] = {}
        self._repairs: Counter[str] = Counter()
        self._standing: list[Trouble] = []
        self._view: View | None = None
        self._undelivered = 0

    def repaired(self, repair: Repair) -> None:
        self._repairs[repair.reason] += 1
        if repair.run and repair.reason in _WORTH_TELLING:
            with contextlib.suppress(queue.Full):
                self._news.put_nowait(
                    Trouble(REPAIR, repair.run.namespace, repair.run.name, "has a bad node.", repair.message)
                )

    def watch(self, view: Callable[[float], View | None]) -> None:
        """Never returns."""
        while True:
            try:
                self.look(view(time.time()), time.time())
            except Exception:
                log.exception("could not look for stuck runs")
                time.sleep(RETRY_S)
            time.sleep(LOOK_S)

    def look(self, view: View | None, now: float) -> None:
        self._view = view
        if view:
            self._listen(view, now)
            found = troubles(view, self._patience, self._last_line_at, now)
            self._standing = [each for each in found if each.namespace in (self._namespaces or [each.namespace])]
        self._quiet_until = {key: until for key, until in self._quiet_until.items() if until > now}
        for trouble in [*(self._news.get() for _ in range(self._news.qsize())), *self._standing]:
            key = (trouble.kind, trouble.namespace, trouble.run)
            self._sent = [at for at in self._sent if at > now - 3600]
            if self._url_file and key not in self._quiet_until and len(self._sent) < PER_HOUR:
                rest_s = REMIND_S if trouble.kind in (STUCK, SILENT) else 60 if trouble.kind == FAILED else REPAIRS_S
                taken = self._tell(self._url_file, trouble)
                self._sent += [now] * taken
                self._quiet_until[key] = now + (rest_s if taken else RETRY_S)

    def _listen(self, view: View, now: float) -> None:
        """A pod is asked for the time of its last line only once it may have been silent for too long."""
        heard: dict[str, float] = {}
        for run in view.runs if self._url_file else ():
            for pod in printers(run) if run.namespace in (self._namespaces or [run.namespace]) else ():
                uid = pod["metadata"]["uid"]
                at, key = self._last_line_at.get(uid, 0), ("asked", uid, "")
                if now - at > self._patience.silent_after_s and key not in self._quiet_until:
                    try:
                        at = self._api.last_line_at(run.namespace, name_of(pod))
                    except (OSError, ValueError):  # which proves nothing
                        at = 0
                    if now - at > self._patience.silent_after_s:  # only then, or an old answer could pass for silence
                        self._quiet_until[key] = now + 60
                heard |= {uid: at} if at else {}
        self._last_line_at = heard

    def _tell(self, url_file: Path, trouble: Trouble) -> bool:
        command = {SILENT: "stacks", FAILED: "diagnose"}.get(trouble.kind, "status")
        run = webhook.harmless(trouble.run)
        text = f"{run} {trouble.what} {webhook.harmless(trouble.detail)}".strip()
        text += f"\nNext: `pilothouse {command} {run} -n {trouble.namespace}`"
        try:
            problem = webhook.post(
                url_file.read_text().strip(), {"text": text, "run": trouble.run, "kind": trouble.kind}
            )
        except (OSError, ValueError):
            problem = "its Secret or key is missing, or is not text"
        if problem:
            self._undelivered += 1
            log.warning("the webhook did not take the %s message about %s (%s)", trouble.kind, trouble.run, problem)
        return not problem

    def exposition(self) -> bytes:
        view = self._view
        lasting = {(each.namespace, each.run, each.kind) for each in self._standing if each.kind != FAILED}
        families: dict[tuple[str, str], dict[str, float]] = {
            ("following", "1 while it follows the cluster, and so can decide."): {"": int(bool(view))},
            ("runs", "Runs that have pods."): {"": sum(bool(run.pods) for run in view.runs)} if view else {},
            ("nodes_quarantined", "By anyone."): {"": sum(map(records.is_quarantined, view.nodes.values()))}
            if view
            else {},
            ("nodes_not_ready", "Of the whole cluster."): {"": view.down} if view else {},
            ("repairs_total", "What it has done, by the Event's reason."): {
                f'{{reason="{reason}"}}': count
                for reason, count in (dict.fromkeys(_WORTH_TELLING, 0) | self._repairs).items()
            },
            ("run_in_trouble", "1 for each run that is stuck or silent."): {
                f'{{run_namespace="{home}",run="{run}",kind="{kind}"}}': 1 for home, run, kind in sorted(lasting)
            },
            ("undelivered_messages_total", "Tries that the webhook did not take."): {"": self._undelivered},
        }
        text = ""
        for (key, meaning), samples in families.items():
            name, kind = f"pilothouse_keeper_{key}", "counter" if key.endswith("_total") else "gauge"
            text += f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"
            text += "".join(f"{name}{labels} {value}\n" for labels, value in samples.items())
        return text.encode()

    def server(self, port: int) -> ThreadingHTTPServer:
        notifier = self

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                self.send_response(200)
                self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
                self.end_headers()
                self.wfile.write(notifier.exposition())

            def log_message(self, *_: object) -> None:
                pass

        return ThreadingHTTPServer(("", port), Handler)
