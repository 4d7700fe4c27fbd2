"""Messages to a Slack or Google Chat webhook. The keeper's chart carries this module too."""

import email.utils
import json
import re
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from urllib.error import HTTPError

from pilothouse_pod.records.redaction import Redactor

TIMEOUT_S = 10
RETRY_WAITS_S = (1, 4, 15)
LONGEST_WAIT_S = 3600  # whatever Retry-After asks for
_LOOK_ALIKES = str.maketrans("<>@&`*|", "‹›＠＆'∗¦")
# After a dot or colon that would make a chat program see a host name, a URL or an IP address.
_INSIDE_LINK = re.compile(r"(?<=\w[.:])(?=[^\W\d]|/|\d+\.\d)")
_WORD_JOINER = "\u2060"  # invisible


def escape_for_chat(text: str, limit: int = 400) -> str:
    """The text as one line, in which a chat program finds no mention, markup, link or credential."""
    printable = "".join(c if c.isprintable() else " " for c in Redactor({}).text(text)[: 4 * limit])
    line = " ".join(printable.split())[:limit]
    return _INSIDE_LINK.sub(_WORD_JOINER, line.translate(_LOOK_ALIKES))


@dataclass(frozen=True, kw_only=True)
class Alert:
    run: str
    kind: str
    what: str  # our own words, which follow the run's name
    detail: str = ""  # text from a log or from Kubernetes, which is escaped
    notes: tuple[str, ...] = ()  # more lines of our own
    next_command: str  # the words after `pilothouse`

    @property
    def text(self) -> str:
        headline = f"{escape_for_chat(self.run)} {self.what} {escape_for_chat(self.detail)}".strip()
        return "\n".join([headline, *self.notes, f"Next: `pilothouse {self.next_command}`"])


def in_last_hour(times: Iterable[float], now: float) -> list[float]:
    """For limits on how many alerts are sent."""
    return [at for at in times if at > now - 3600]


@dataclass(frozen=True)
class DeliveryError:
    reason: str  # never holds the URL, which is a secret
    temporary: bool = False
    retry_after_s: float = 0  # as the webhook asks


def _retry_after_s(header: str) -> float:
    """The header holds seconds or a date."""
    try:
        wait_s = (
            int(header) if header.isdecimal() else email.utils.parsedate_to_datetime(header).timestamp() - time.time()
        )
    except (ValueError, OverflowError):
        return 0
    return min(max(wait_s, 0), LONGEST_WAIT_S)


class Webhook:
    def __init__(self, url: str) -> None:
        self._url = url.strip()
        self._text_only = False
        # There is no handler for redirects or files, so a message goes to that address or nowhere.
        self._opener = urllib.request.OpenerDirector()
        for handler in (
            urllib.request.ProxyHandler(),
            urllib.request.UnknownHandler(),
            urllib.request.HTTPHandler(),
            urllib.request.HTTPSHandler(),
            urllib.request.HTTPDefaultErrorHandler(),
            urllib.request.HTTPErrorProcessor(),
        ):
            self._opener.add_handler(handler)

    def post(self, alert: Alert) -> DeliveryError | None:
        """Waits for the answer. Returns None if the message was accepted."""
        text_only = self._text_only
        fields = {"text": alert.text} if text_only else {"text": alert.text, "run": alert.run, "kind": alert.kind}
        headers = {"Content-Type": "application/json; charset=UTF-8"}
        try:
            request = urllib.request.Request(self._url, json.dumps(fields).encode(), headers)
            self._opener.open(request, timeout=TIMEOUT_S).close()
        except HTTPError as error:
            error.close()
            if error.code == 400 and not text_only:  # Google Chat refuses any field that it does not know
                self._text_only = True
                return self.post(alert)
            return DeliveryError(
                f"HTTP {error.code}",
                temporary=error.code == 429 or error.code >= 500,
                retry_after_s=_retry_after_s(error.headers.get("Retry-After", "").strip()),
            )
        except Exception as error:  # its text may quote the URL, so only its type is reported
            cause = getattr(error, "reason", error)
            if not isinstance(cause, OSError):
                return DeliveryError("the URL is not http(s), or the answer is not HTTP")
            # After a timeout the message may have arrived, and another try would repeat it.
            return DeliveryError(type(cause).__name__, temporary=not isinstance(cause, TimeoutError))
        return None


class BackgroundSender:
    """Posts each alert from a thread of its own, and tries again after a temporary error."""

    def __init__(self, webhook: Webhook, log: Callable[[str], None]) -> None:
        self._webhook, self._log = webhook, log
        self._threads: list[threading.Thread] = []

    def send(self, alert: Alert) -> None:
        running = [thread for thread in self._threads if thread.is_alive()]
        previous = running[-1] if running else None
        thread = threading.Thread(target=self._deliver, args=(alert, previous), daemon=True)
        thread.start()
        self._threads = [*running, thread]

    def wait(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in self._threads):
            self._log("warning: this pod is exiting before the webhook has accepted its last message")

    def _deliver(self, alert: Alert, previous: threading.Thread | None) -> None:
        if previous:
            previous.join(1)  # keeps the messages in order, unless the endpoint is slow
        error = self._webhook.post(alert)
        for wait_s in RETRY_WAITS_S:
            if not (error and error.temporary):
                break
            time.sleep(max(wait_s, error.retry_after_s))
            error = self._webhook.post(alert)
        if error:
            self._log(f"warning: the webhook did not accept the {alert.kind} message ({error.reason})")
