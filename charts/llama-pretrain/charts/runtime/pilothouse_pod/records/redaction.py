"""Keeping secrets out of logs and artifacts."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any
from urllib import parse

MASK = "[redacted]"
WEBHOOK = "PILOTHOUSE_WEBHOOK_URL"
# TOKENIZERS_PARALLELISM and NUM_OF_TOKENS_PER_CHUNK are not secrets, nor is moe_token_dispatcher_type.
_SECRET_NAME = re.compile(
    r"(^|[-_.])(secrets?|passw(or)?d|passphrase|authorization|(api|access|private)[-_]?key)($|[-_.])"
    r"|(?<!eos_)(?<!bos_)(?<!pad_)(?<!eod_)(?<!per_)token\d*$|(^|[-_.])token_\d+$|password$|secret$"
    r"|(^|[-_.])(key|pass|pat|auth|credentials?|dsn|webhook([-_]?url)?)$"
    r"|^-(hf|wdk)$",  # NVIDIA's short flags for the Hugging Face token and the W&B key
    re.IGNORECASE,
)
_HF_TOKEN = re.compile(rb"hf_[A-Za-z0-9]{30,}")
_URL_PASSWORD = re.compile(rb"(://[^/\s:@]{0,256}:)[^/\s@]{1,512}@")
_SECRET_VARIABLE = re.compile(r"(^|_)TOKEN_(?!(PATH|FILE|DIR|URL|ID|COUNT|LIMIT|TYPE)$)[A-Z0-9_]+$")
_SHORTEST = 6  # masking every "1" or "true" in a log would ruin it


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VARIABLE.search(name))


class Redactor:
    """Masks the values of secret variables and arguments wherever they appear, and anything shaped like a token."""

    def __init__(self, env: Mapping[str, str], arguments: Iterable[str] = (), secret_names: Collection[str] = ()):
        self._names = set(secret_names)
        values = [value for name, value in env.items() if self._is_secret(name, value)]
        previous = ""
        for word in arguments:
            name, equals, value = word.partition("=")
            if equals and is_secret_name(name):
                values.append(value.strip("'\""))
            elif previous.startswith("-") and "=" not in previous and is_secret_name(previous):
                values.append(word)
            previous = word
        forms: set[bytes] = set()
        for value in values:
            for line in map(str.strip, value.splitlines()):
                if len(line) >= _SHORTEST:
                    forms.update(map(_bytes, _spellings(line)))
        self._secrets = sorted(forms, key=len, reverse=True)

    def _is_secret(self, name: str, value: str) -> bool:
        # GOOGLE_APPLICATION_CREDENTIALS and the like hold the path of a secret, which is not secret itself.
        path = value.startswith("/") and name.upper().endswith(("_CREDENTIALS", "_FILE", "_PATH", "_DIR"))
        return bool(value) and (name in self._names or (is_secret_name(name) and not path))

    def data(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, MASK.encode())
        if b"hf_" in data:
            data = _HF_TOKEN.sub(MASK.encode(), data)
        if b"@" in data:
            data = _URL_PASSWORD.sub(rb"\1" + MASK.encode() + b"@", data)
        return data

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
