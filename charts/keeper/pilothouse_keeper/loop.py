"""The keeper's main loop: it follows the cluster, asks `decisions` for repairs, and makes them."""

import logging
import math
import threading
import time
from dataclasses import replace
from urllib.error import HTTPError

from pilothouse_keeper.api import Api
from pilothouse_keeper.decisions import Settings, decide_with_spares
from pilothouse_keeper.evidence import node_failure, one_line
from pilothouse_keeper.mirror import Mirror
from pilothouse_keeper.notifier import KeeperNotifier
from pilothouse_keeper.objects import ALIVE, NODE, OURS, POD, WORKLOAD, Object
from pilothouse_keeper.repairs import Repair, Write, image_notes
from pilothouse_keeper.runs import View
from pilothouse_keeper.suspects import FRESH_S

TICK_S = 1
RETRY_S = 10  # before a refused repair is tried again
REPEAT_S = 1800  # before an Event that only explains is repeated. Events last an hour
GONE_S = 60  # how long a deleted pod is remembered, unless it is evidence against its node
SPARE_CACHE_S = 10  # how long the list of a spare node's pods is reused
log = logging.getLogger(__name__)


class Keeper:
    """Its state in memory only saves requests, so a restarted keeper makes the same decisions."""

    def __init__(
        self, api: Api, settings: Settings, dry_run: bool = False, notifier: KeeperNotifier | None = None
    ) -> None:
        self._api, self._settings, self._dry_run, self._notifier = api, settings, dry_run, notifier
        self._changed = threading.Condition()
        self._mirrors = {
            NODE: Mirror(api, NODE, self._changed),
            POD: Mirror(api, POD, self._changed, OURS, self._remember_deleted),
            WORKLOAD: Mirror(api, WORKLOAD, self._changed),
        }
        # Each entry has the time at which it expires.
        self._gone: list[tuple[float, Object]] = []
        self._not_before: dict[str, float] = {}
        self._pods_by_node: dict[str, tuple[float, list[Object]]] = {}

    def run_forever(self) -> None:
        for mirror in self._mirrors.values():
            threading.Thread(target=mirror.follow, daemon=True).start()
        if self._notifier:
            threading.Thread(target=self._notifier.run_forever, args=(self._view,), daemon=True).start()
        while True:
            began = time.monotonic()
            try:
                if self._step(time.time()):
                    continue
            except Exception:  # one odd object must not end the keeper, nor fill its log
                log.exception("could not work out which repairs to make")
                time.sleep(RETRY_S)
            busy_s = time.monotonic() - began
            with self._changed:
                self._changed.wait(TICK_S)
            time.sleep(min(2 * busy_s + 0.02, TICK_S))  # a storm of changes takes a third of a core at most

    def _remember_deleted(self, pod: Object) -> None:
        """A restart deletes a failed pod within moments."""
        keep_s = FRESH_S if node_failure(pod) else GONE_S
        self._gone.append((time.time() + keep_s, pod))

    def _view(self, now: float) -> View | None:
        with self._changed:
            if not all(mirror.current for mirror in self._mirrors.values()):
                return None
            self._gone = [entry for entry in self._gone if entry[0] > now]
            return View(
                nodes={name: node for (_, name), node in self._mirrors[NODE].objects.items()},
                pods=list(self._mirrors[POD].objects.values()),
                gone=[pod for _, pod in self._gone],
                workloads=list(self._mirrors[WORKLOAD].objects.values()),
            )

    def _step(self, now: float) -> bool:
        """Whether it changed anything."""
        view = self._view(now)
        if not view:
            return False
        if not self._dry_run:
            self._annotate_image_ids(view, now)
        settings = self._settings
        # Just after an outage of the API server, nodes look dead only because their kubelets could not report.
        if now < self._mirrors[NODE].failed_at + settings.dead_after_s:
            settings = replace(settings, dead_after_s=math.inf)
        self._not_before = {key: until for key, until in self._not_before.items() if until > now}
        for repair in decide_with_spares(view, settings, now, self._pods_on):
            if repair.key not in self._not_before and self._apply(repair, view, now):
                return True
        return False

    def _annotate_image_ids(self, view: View, now: float) -> None:
        for write in image_notes(view, self._settings.namespaces):
            key = f"image {write.namespace} {write.name}"
            if key not in self._not_before:
                self._not_before[key] = now + REPEAT_S
                if problem := self._send(write, ignored_codes=(404,)):
                    log.warning("could not annotate pod %s with its image's digest: %s", write.name, problem)

    def _pods_on(self, node: str) -> list[Object]:
        if self._pods_by_node.get(node, (0, []))[0] < time.time():
            listing = self._api.read(POD, "v1", {"fieldSelector": f"spec.nodeName={node},{ALIVE}"})
            self._pods_by_node[node] = time.time() + SPARE_CACHE_S, listing["items"]
        return self._pods_by_node[node][1]

    def _apply(self, repair: Repair, view: View, now: float) -> bool:
        key = repair.key
        if self._dry_run and repair.writes:
            repair = repair.as_dry_run()
        for write in repair.writes:
            ignored_codes = (404,) if write.method == "DELETE" else ()
            if problem := self._send(write, ignored_codes):
                conflict = problem.startswith("409")  # the object has changed, and its next version is on the way
                self._not_before[key] = now + (0.1 if conflict else RETRY_S)
                level = logging.DEBUG if conflict else logging.WARNING
                log.log(level, "this repair failed (%s): %s", problem, repair.message)
                return False
        log.info("%s: %s", repair.reason, repair.message)
        if self._notifier and repair.writes:
            self._notifier.on_repair(repair)
        for event in repair.events(now):
            if problem := self._send(event, ignored_codes=(409,)):
                log.warning("could not record an Event in namespace %s: %s", event.namespace, problem)
        if repair.writes:
            self._wait_until_seen(repair.writes[0], view)
        self._not_before[key] = time.time() + (RETRY_S if repair.writes else REPEAT_S)
        return bool(repair.writes)

    def _send(self, write: Write, ignored_codes: tuple[int, ...]) -> str:
        """Returns what went wrong, beginning with the HTTP status if there is one. Empty on success."""
        try:
            self._api.send(write)
        except HTTPError as error:
            with error:
                if error.code not in ignored_codes:
                    return f"{error.code} {one_line(error.read().decode(errors='replace'))}"
        except OSError as error:
            return str(error)
        return ""

    def _wait_until_seen(self, write: Write, view: View) -> None:
        """The next decision must see this one's effect, or it could quarantine more nodes than is allowed."""
        seen = {id(document) for document in (*view.nodes.values(), *view.pods, *view.workloads)}
        mirror = self._mirrors[write.kind]
        with self._changed:
            self._changed.wait_for(lambda: id(mirror.objects.get((write.namespace, write.name))) not in seen, RETRY_S)
