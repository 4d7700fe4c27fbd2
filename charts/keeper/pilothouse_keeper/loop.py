"""The keeper's edge: it follows the cluster, asks `decisions`, and does what they answer."""

import logging
import math
import threading
import time
from dataclasses import replace
from urllib.error import HTTPError

from pilothouse_keeper.api import Api
from pilothouse_keeper.decisions import Settings, decide_with_spares
from pilothouse_keeper.evidence import one_line, sighting
from pilothouse_keeper.mirror import Mirror
from pilothouse_keeper.notifier import KeeperNotifier
from pilothouse_keeper.objects import ALIVE, NODE, OURS, POD, WORKLOAD, Object
from pilothouse_keeper.repairs import Repair, Write, image_notes
from pilothouse_keeper.runs import View
from pilothouse_keeper.suspects import FRESH_S

TICK_S = 1
RETRY_S = 10  # a repair that was refused
REPEAT_S = 1800  # an explanation, whose Event lasts an hour
GONE_S = 60  # how long a deleted pod is remembered, unless it speaks against its node
VISITORS_S = 10  # how long a look at a spare holds
log = logging.getLogger(__name__)


class Keeper:
    """What it holds in memory only saves requests. A new one comes to the same decisions."""

    def __init__(
        self, api: Api, settings: Settings, dry_run: bool = False, notifier: KeeperNotifier | None = None
    ) -> None:
        self._api, self._settings, self._dry_run, self._notifier = api, settings, dry_run, notifier
        self._changed = threading.Condition()
        self._mirrors = {
            NODE: Mirror(api, NODE, self._changed),
            POD: Mirror(api, POD, self._changed, OURS, self._remember),
            WORKLOAD: Mirror(api, WORKLOAD, self._changed),
        }
        # Each with the time until which it holds.
        self._gone: list[tuple[float, Object]] = []
        self._resting: dict[str, float] = {}
        self._visitors: dict[str, tuple[float, list[Object]]] = {}

    def keep(self) -> None:
        """Never returns."""
        for mirror in self._mirrors.values():
            threading.Thread(target=mirror.follow, daemon=True).start()
        if self._notifier:
            threading.Thread(target=self._notifier.watch, args=(self._view,), daemon=True).start()
        while True:
            began = time.monotonic()
            try:
                if self._step(time.time()):
                    continue
            except Exception:  # one odd object must not end the keeper, nor fill its log
                log.exception("could not decide")
                time.sleep(RETRY_S)
            busy_s = time.monotonic() - began
            with self._changed:
                self._changed.wait(TICK_S)
            time.sleep(min(2 * busy_s + 0.02, TICK_S))  # a storm of changes takes a third of a core at most

    def _remember(self, pod: Object) -> None:
        """A restart deletes a failed pod within moments."""
        self._gone.append((time.time() + (FRESH_S if sighting(pod) else GONE_S), pod))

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
        if not (view := self._view(now)):
            return False
        if not self._dry_run:
            self._pass_on_image_ids(view, now)
        settings = self._settings
        if now < self._mirrors[NODE].failed_at + settings.dead_after_s:  # the kubelets could not report either
            settings = replace(settings, dead_after_s=math.inf)
        self._resting = {key: until for key, until in self._resting.items() if until > now}
        for repair in decide_with_spares(view, settings, now, self._pods_on):
            if repair.key not in self._resting and self._do(repair, view, now):
                return True
        return False

    def _pass_on_image_ids(self, view: View, now: float) -> None:
        for write in image_notes(view, self._settings.namespaces):
            if (key := f"image {write.namespace} {write.name}") not in self._resting:
                self._resting[key] = now + REPEAT_S
                if refusal := self._send(write, passing=(404,)):
                    log.warning("could not tell pod %s its image's digest: %s", write.name, refusal)

    def _pods_on(self, node: str) -> list[Object]:
        if self._visitors.get(node, (0, []))[0] < time.time():
            listing = self._api.read(POD, "v1", {"fieldSelector": f"spec.nodeName={node},{ALIVE}"})
            self._visitors[node] = time.time() + VISITORS_S, listing["items"]
        return self._visitors[node][1]

    def _do(self, repair: Repair, view: View, now: float) -> bool:
        key = repair.key
        if self._dry_run and repair.writes:
            repair = repair.rehearsed()
        for write in repair.writes:
            if refusal := self._send(write, passing=(404,) * (write.method == "DELETE")):
                conflict = refusal.startswith("409")  # the object has changed, and its next version is on the way
                self._resting[key] = now + (0.1 if conflict else RETRY_S)
                log.log(logging.DEBUG if conflict else logging.WARNING, "not done (%s): %s", refusal, repair.message)
                return False
        log.info("%s: %s", repair.reason, repair.message)
        if self._notifier and repair.writes:
            self._notifier.repaired(repair)
        for event in repair.events(now):
            if refusal := self._send(event, passing=(409,)):
                log.warning("could not record an Event in namespace %s: %s", event.namespace, refusal)
        if repair.writes:
            self._await(repair.writes[0], view)
        self._resting[key] = time.time() + (RETRY_S if repair.writes else REPEAT_S)
        return bool(repair.writes)

    def _send(self, write: Write, passing: tuple[int, ...]) -> str:
        try:
            self._api.send(write)
        except HTTPError as error:
            with error:
                return (
                    "" if error.code in passing else f"{error.code} {one_line(error.read().decode(errors='replace'))}"
                )
        except OSError as error:
            return str(error)
        return ""

    def _await(self, write: Write, view: View) -> None:
        """The next decision must see this one's effect, or it could pass the cap."""
        seen = {id(document) for document in (*view.nodes.values(), *view.pods, *view.workloads)}
        mirror = self._mirrors[write.kind]
        with self._changed:
            self._changed.wait_for(lambda: id(mirror.objects.get((write.namespace, write.name))) not in seen, RETRY_S)
