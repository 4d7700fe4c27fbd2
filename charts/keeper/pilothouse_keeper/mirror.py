"""A copy of one kind of object, which a watch keeps current."""

import logging
import threading
import time
from collections.abc import Callable
from urllib.error import HTTPError

from pilothouse_keeper.api import Api
from pilothouse_keeper.objects import Kind, Object, name_of

RETRY_S = 2
NOT_INSTALLED_RETRY_S = 60  # for a custom resource that the cluster does not have
log = logging.getLogger(__name__)


class Mirror:
    """`changed` guards every attribute, and is notified of each change."""

    def __init__(
        self,
        api: Api,
        kind: Kind,
        changed: threading.Condition,
        labels: str = "",
        deleted: Callable[[Object], None] = lambda _: None,
    ) -> None:
        self.objects: dict[tuple[str, str], Object] = {}
        self.current = False
        self.failed_at = 0.0  # Unix time
        self._api, self._kind, self._changed, self._deleted = api, kind, changed, deleted
        self._query = {"labelSelector": labels}

    def follow(self) -> None:
        """Never returns."""
        last_warning = ""
        while True:
            try:
                self._follow_once()
                last_warning = ""
            except Exception as error:  # a cut connection raises all sorts
                warning = f"cannot follow {self._kind.plural}, so no repairs are made for now: {error}"
                if warning != last_warning:
                    log.warning(warning)
                last_warning = warning
                with self._changed:
                    self.current, self.failed_at = False, time.time()
                time.sleep(RETRY_S)

    def _follow_once(self) -> None:
        version, listing = self._list()
        with self._changed:
            if self.failed_at and not self.current:
                log.info("following %s again", self._kind.plural)
            self.objects = {_key(item): item for item in listing.get("items") or []}
            self.current = True
            self._changed.notify_all()
        if not version:
            time.sleep(NOT_INSTALLED_RETRY_S)
            return
        resource_version = listing["metadata"]["resourceVersion"]
        while True:
            began = time.monotonic()
            query = {**self._query, "resourceVersion": resource_version}
            for event in self._api.watch(self._kind, version, query):
                if event["type"] == "ERROR":  # usually because that version is too old
                    time.sleep(RETRY_S / 10)
                    return
                resource_version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._apply(event["type"], event["object"])
            time.sleep(max(0, began + RETRY_S - time.monotonic()))

    def _list(self) -> tuple[str, Object]:
        for version in self._kind.versions:
            try:
                return version, self._api.read(self._kind, version, self._query)
            except HTTPError as error:
                if error.code != 404 or not self._kind.group:
                    raise
        return "", {}

    def _apply(self, change: str, document: Object) -> None:
        with self._changed:
            if change == "DELETED":
                self.objects.pop(_key(document), None)
                self._deleted(document)
            else:
                self.objects[_key(document)] = document
            self._changed.notify_all()


def _key(document: Object) -> tuple[str, str]:
    return document["metadata"].get("namespace", ""), name_of(document)
