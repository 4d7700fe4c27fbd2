"""Keeping secrets out of logs and artifacts."""

import base64
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any
from urllib import parse

from pilothouse_pod.records import credentials
from pilothouse_pod.records.credentials import credentials_among, credentials_in, is_credential

MASK = "[redacted]"
WEBHOOK = "PILOTHOUSE_WEBHOOK_URL"
_MASK = MASK.encode()
_SHAPES = [(words.encode().split(), shape.encode()) for words, shape in credentials.SHAPES]
_SHORTEST = 6  # masking every "1" or "true" in a log would ruin it
# A line of a PEM key, after whatever a logger put before it. A key that is cut short may be followed by plain words.
_KEY_LINE = rb"""(?<![^\s"':])(?![A-Z]?[a-z]+\b(?![+/=]))[A-Za-z0-9+/]{3,}=*(?=(\\n)?["',\s]*$)"""
_KEY_LINES = 128  # an RSA key of 8,192 bits has 100


class Redactor:
    """Masks the credentials in these variables, arguments and files wherever they appear, and others by shape."""

    def __init__(
        self,
        env: Mapping[str, str],
        arguments: Iterable[str] = (),
        secret_names: Collection[str] = (),
        files: Iterable[str] = (),
        plugins: Iterable[str] = (),
    ):
        self._names = set(secret_names)
        values = {value for name, value in env.items() if self._is_secret(name, value)}
        values.update(credentials_among(arguments), *map(credentials_in, (*env.values(), *files)))
        values.update(*(credentials_in(text, python=True) for text in plugins))
        values.update(*map(_url_parts, list(values)))
        values.discard(MASK)
        forms: set[bytes] = set()
        for value in values:
            for line in map(str.strip, value.splitlines()):
                if len(line) >= _SHORTEST and not re.fullmatch("-----[A-Z ]+-----", line):  # which frames a key
                    forms.update(map(_bytes, _spellings(line)))
            forms.update(_in_base64(_bytes(value)))
        self._secrets = sorted(forms, key=len, reverse=True)

    def _is_secret(self, name: str, value: str) -> bool:
        return bool(value) and (name in self._names or is_credential(name, value))

    def data(self, data: bytes) -> bytes:
        return self.stream()(data)

    def stream(self) -> Callable[[bytes], bytes]:
        """Like `data`, for one text that comes in pieces of whole lines. It follows a PEM key from piece to piece."""
        key_lines_left = 0

        def key_line(line: bytes) -> bytes:
            nonlocal key_lines_left
            if re.search(credentials.KEY_HEADER.encode() + rb"""(\\n)?["'\s]*$""", line):
                key_lines_left = _KEY_LINES
            elif b"-----END" in line:
                key_lines_left = 0
            elif key_lines_left > 0:
                key_lines_left -= 1
                return re.sub(_KEY_LINE, _MASK, line)
            return line

        def masked(data: bytes) -> bytes:
            for secret in self._secrets:
                data = data.replace(secret, _MASK)
            lower = data.lower()
            for words, shape in _SHAPES:
                if any(map(lower.__contains__, words)):
                    data = re.sub(shape, _without_group, data)
            if key_lines_left or b"PRIVATE KEY" in data:
                data = b"".join(map(key_line, data.splitlines(keepends=True)))
            return data

        return masked

    def text(self, text: str) -> str:
        return self.data(_bytes(text)).decode(errors="replace")

    def env(self, env: Mapping[str, str]) -> dict[str, str]:
        return {name: MASK if self._is_secret(name, value) else self.text(value) for name, value in sorted(env.items())}

    def tree(self, value: Any) -> Any:
        """The same JSON-like value with its text masked."""
        if isinstance(value, dict):
            return {key: self.tree(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.tree(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


def _without_group(match: re.Match[bytes]) -> bytes:
    if re.search(credentials.PLACEHOLDER.encode(), match[1]):
        return match[0]
    return match.string[match.start() : match.start(1)] + _MASK + match.string[match.end(1) : match.end()]


def _url_parts(secret: str) -> list[str]:
    """What HTTP clients print of a URL. With a token elsewhere in it, most of its path is only a file's name."""
    url = re.fullmatch(r"https?://[^/?#]*([^?#]*)\??([^#]*).*", secret.strip())
    if not url:
        return []
    parts = [] if any(credentials_in(secret)) else [part for part in url.groups() if len(part) >= 10]
    return parts + [part for part in url[1].split("/") if len(part) >= 16 and "." not in part]


def _in_base64(secret: bytes) -> Iterator[bytes]:
    """At each offset in a text such as `user:password`, without the characters that depend on its neighbours."""
    for offset in range(3 if len(secret) >= 8 else 0):
        whole = bytes(offset) + secret
        yield base64.b64encode(whole)[(0, 2, 3)[offset] : len(whole) * 4 // 3]


def _spellings(secret: str) -> Iterator[str]:
    """How programs print a text, without the quotes around it."""
    yield from (secret, json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1])
    # Python escapes a single quote only if the whole string has both kinds, of which the secret may be a part.
    for literal in (repr(f"'\"{secret}")[4:-1], repr(b"'\"" + _bytes(secret))[5:-1]):
        yield from (literal, literal.replace("\\'", "'"))
    for quote in ("'\\''", "'\"'\"'", "''"):  # bash's `set -x`, shlex and YAML
        yield secret.replace("'", quote)
    for special in (r'["\\$`]', r"""[][ '"\\|&;()<>!{}*?^$`,]"""):  # `export -p` and `printf %q`
        yield re.sub(special, r"\\\g<0>", secret)
    for safe in ("", "/", "!*'()"):  # the last is JavaScript's
        for encoded in (parse.quote(_bytes(secret), safe), parse.quote_plus(_bytes(secret), safe)):
            yield from (encoded, re.sub("%..", lambda code: code[0].lower(), encoded))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
