"""Posting to a Slack or Google Chat webhook. The pod runtime has a twin, and one test holds for both."""

import json
import re
import urllib.request
from urllib.error import HTTPError

ANSWER_S = 10
_LOOK_ALIKES = str.maketrans("<>@&`*|", "‹›＠＆'∗¦")


def harmless(text: str, limit: int = 400) -> str:
    """One line in which a chat finds no mention, markup or link. An invisible word joiner parts what it would link."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * limit]).split())[:limit]
    return re.sub(r"(?<=\w[.:])(?=[^\W\d]|/|\d+\.\d)", "\u2060", line.translate(_LOOK_ALIKES))


def post(url: str, message: dict[str, str]) -> str:
    """What went wrong, in words that never hold the URL. Empty if it was taken."""
    if not url.startswith(("https://", "http://")):
        return "it is no http(s) URL"
    try:
        headers = {"Content-Type": "application/json; charset=UTF-8"}
        request = urllib.request.Request(url, json.dumps(message).encode(), headers)
        urllib.request.urlopen(request, timeout=ANSWER_S).close()
    except HTTPError as error:
        if error.code == 400 and len(message) > 1:  # Google Chat refuses any field that it does not know
            return post(url, {"text": message["text"]})
        return f"HTTP {error.code}"
    except Exception as error:
        return type(getattr(error, "reason", error)).__name__
    return ""
