"""Posting to a Slack or Google Chat webhook, from threads that nothing waits long for. The keeper has a twin."""

import json
import re
import threading
import time
import urllib.request
from collections.abc import Callable
from urllib.error import HTTPError

ANSWER_S = 10
PAUSES_S = (1, 4, 15)  # before another try
_LOOK_ALIKES = str.maketrans("<>@&`*|", "‹›＠＆'∗¦")


def harmless(text: str, limit: int = 400) -> str:
    """One line in which a chat finds no mention, markup or link. An invisible word joiner parts what it would link."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * limit]).split())[:limit]
    return re.sub(r"(?<=\w[.:])(?=[^\W\d]|/|\d+\.\d)", "\u2060", line.translate(_LOOK_ALIKES))


class Webhook:
    def __init__(self, url: str, warn: Callable[[str], None]) -> None:
        self._url, self._warn = url.strip(), warn
        self._threads: list[threading.Thread] = []
        self._only_text = False
        # With no handler for redirects or files, a message goes to that address or nowhere.
        self._opener = urllib.request.OpenerDirector()
        for name in ("Proxy", "Unknown", "HTTP", "HTTPS", "HTTPDefaultError"):
            self._opener.add_handler(getattr(urllib.request, f"{name}Handler")())
        self._opener.add_handler(urllib.request.HTTPErrorProcessor())

    def send(self, message: dict[str, str]) -> None:
        waiting = [thread for thread in self._threads if thread.is_alive()]
        thread = threading.Thread(target=self._deliver, args=(message, waiting[-1:]), daemon=True)
        thread.start()
        self._threads = [*waiting, thread]

    def wait(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in self._threads):
            self._warn("warning: the webhook has not taken the last message, and this pod waits no longer")

    def _deliver(self, message: dict[str, str], earlier: list[threading.Thread]) -> None:
        for thread in earlier:
            thread.join(1)  # in order, unless the endpoint is slow
        for pause_s in (*PAUSES_S, None):
            body = json.dumps({"text": message["text"]} if self._only_text else message).encode()
            try:
                request = urllib.request.Request(self._url, body, {"Content-Type": "application/json; charset=UTF-8"})
                self._opener.open(request, timeout=ANSWER_S).close()
                return
            except HTTPError as error:
                problem, again = f"HTTP {error.code}", error.code == 429 or error.code >= 500
                if error.code == 400 and b'"kind":' in body:  # Google Chat refuses any field that it does not know
                    self._only_text = again = True
            except Exception as error:  # its text may quote the URL. After a timeout the message may have arrived
                cause = getattr(error, "reason", error)
                problem, again = (
                    type(cause).__name__,
                    isinstance(cause, OSError) and not isinstance(cause, TimeoutError),
                )
                problem = problem if isinstance(cause, OSError) else "it is no http(s) URL, or the answer is not HTTP"
            if not (again and pause_s):
                break
            time.sleep(pause_s)
        self._warn(f"warning: the webhook did not take the {message['kind']} message ({problem})")
