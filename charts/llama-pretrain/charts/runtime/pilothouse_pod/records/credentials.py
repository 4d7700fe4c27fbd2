"""What counts as a credential.

`make generate` copies the patterns to the chart, so they must suit Go's RE2 too, which has no lookaround.
"""

import re
from collections.abc import Iterable, Iterator

NAME = (
    r"(?i:(^|[-_.])(secrets?|passw(or)?d|passphrase|authorization|(api|access|private)[-_]?key|webhook.?url)($|[-_.])"
    r"|(token_?\d*|password|_pwd|secret|(secret|access|account)key|otlp\w*_headers)$"
    r"|(^|[-_.])(key|pass|pat|auth|credentials?|dsn|webhook)$)"
    r"|(^|_)(TOKEN_\w+|CREDENTIALS?_(JSON|B64|BASE64))$"
    r"|^-(hf|wdk)$"  # NVIDIA's short flags for the Hugging Face token and the W&B key
)
# A NAME=VALUE with such a name that is no credential, unless it also matches ALWAYS.
ORDINARY = (
    r"(?i:^[^=]*((eos|bos|pad|eod|per|unk)_token|[-_](file|path|dir|name)|token_(url|id|count|limit|type)"
    r"|(json|text|label|input|output|sort|cache|public)[-_]key)="
    r"|^[^=]*=(|true|false|yes|no|on|off|none|null|0|1|bearer|\$\(\w+\)|\$\{[^}]*\})$"
    r"|^[^=]*token\w*=(\d{1,13}|<.*>|\[[a-z]+\])$)"  # a count, or a tokenizer's
    r"|^[^=]*(?i:key|credentials?|auth|token|_pwd)="  # the path of a secret is not secret itself
    r"((~|\.\.?|\$\(\w+\)|/[a-z0-9_.-]+)/[\w./-]*|[\w./-]+\.(json|pem|key|txt))$"
    r"|^[^=A-Z]*key=[a-z]*(\d{0,3}[-_. ][a-z]*)*$"  # the name of a field, a metric or a weight
)
ALWAYS = r"^[^=]*(api|secret|access|private|wandb|encryption|signing).?key=[-\w ]{6,}$"

# Names with their values in a script, a config file or a longer value.
_NAME = (
    r"[\w.-]{0,40}(?i:secrets?|pass(?:word|wd|phrase)?|token|key|auth(?:orization)?|pat|credentials?|dsn|webhook)"
    r"(?:[-_.\d][\w.-]{0,40})?"
)
_VALUE = r"""('[^'\n]{6,}'|"[^"$`\n]{6,}"|[^\s"'$`,;&(){}<>|\[\]\\]{6,}[(\[]?)"""
ASSIGNMENTS = (rf"""(?:^|[^\w.-])({_NAME})["']?(?::-| ?[=:] ?){_VALUE}""", rf"(?:^|\s)(--{_NAME}) {_VALUE}")
# In Python a value without quotes is code, unless it is in a string that a shell will get.
_STRING = r"""('[^'\n]{6,}'|"[^"\n]{6,}")"""
PYTHON_ASSIGNMENTS = (
    rf"""(?:^|[^\w.-])({_NAME})(?:["']\]?|: ?str)? ?[=:] ?[rb]?{_STRING}""",
    rf"""["']([A-Z_]{{0,40}}(?:TOKEN|KEY|SECRET|PASSWORD))["'], ?{_STRING}""",
    rf"""(?:export |["'])({_NAME})={_VALUE}""",
    ASSIGNMENTS[1],
)
# One of those that is code: a call, or an unquoted word with no digit, unless it follows a VARIABLE or a --flag.
CODE = r"""[(\[]$|^[A-Z0-9_][A-Z0-9_.-]*[a-z][^=]*=[^'"\d]\D*$|^[a-z][^=]*=[^'"\d]\D*$"""
# In Python, unless it matches ALWAYS: a dictionary's key, or a token's text. To mask "lm loss" would ruin the log.
PYTHON_WORDS = (
    r"^[^=]*(?i:key)=[A-Z]?[a-z]{1,15}((\d{0,3}[_./ ][a-z]{0,15})+\d?)?$"
    r"|^[^=]*(?i:token)=[A-Z]?[a-z]{1,15}([: ][a-z]{0,15})+$"
)

_B64 = "[A-Za-z0-9+/]"
KEY_HEADER = "-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,8}-----"
# Each pattern's one group is a credential. It is tried only on text that has one of its words, in any case.
# None may scan past the next place where it could start and then fail, or its time would be quadratic.
SHAPES = (
    ("@", r'://[^/\s:@]*:([^/\s"]+)@'),
    ("@", r'(?i:https?)://([^/\s:@"]{6,})(?::|:x-oauth-basic)?@'),
    ("@", r'://([^/\s:@"]{20,}):[^/\s"]*@'),
    (
        "? &",
        r"[?&\\](?:amp;|u0026)?[\w.-]{0,30}(?i:token|key|sig|signature|secret|password|credential|auth)="
        r"""([^\s&"'<>()\\]{6,})""",
    ),
    ("authorization", r"(?i:authorization\W{1,8}(?:bearer|basic|token))(?: |%20)([\w.~+/=%-]{6,})"),
    ("bearer", r"[Bb]earer(?: |%20)([\w.~+/-][a-z._-]*[A-Z0-9][\w.~+/=-]*)"),
    ("basic", rf"Basic ({_B64}{{10,}}=+|{_B64}{{24,}})"),
    ("-----begin", KEY_HEADER + r"([\w+/=\\ ]{5,}[\w+/=])"),
    (
        "private_key _secret _token",
        r"""(?:private_key(?:_id)?|client_secret|(?:refresh|access)_token)\\*["'] ?: ?\\*["']([^"'\n]{5,}[^"'\n\\])""",
    ),
    (  # base64 of JSON or PEM that holds `PRIVATE KEY`, `"private_key` or `service_account`, at any of three offsets
        "eyj ewo ew0 ls0t",
        rf"(?:^|[^A-Za-z0-9+/])((?:eyJ|ew[o0]|LS0t){_B64}*(?:UFJJVkFURSBLR|BSSVZBVEUgS0|QUklWQVRFIEtF|InByaXZhdGVfa2V5"
        rf"|Jwcml2YXRlX2tle|icHJpdmF0ZV9rZX|c2VydmljZV9hY2NvdW50|NlcnZpY2VfYWNjb3Vud|zZXJ2aWNlX2FjY291bn){_B64}*=*)",
    ),
    # Slack, Discord and Teams. Google Chat's secrets are in the query. Some errors give a URL's path with no host.
    ("hook", r"(?:hooks\.slack\.com/\w+|/api/(?:v\d+/)?webhooks/\d+|/webhookb2|office\.com/webhook)/([\w@/-]{6,})"),
    ("/services/t", r"/services/(T[A-Z0-9]+/B[A-Z0-9]+/\w+)"),
    (
        "hf_ ghp_ gho_ ghs_ ghu_ _pat_ glpat- xox sk- nvapi- aiza ya29. gocspx- wandb_v1_ akia eyj",
        r"(hf_[A-Za-z0-9]{30,}|\bAKIA[A-Z0-9]{16}\b|\b(?:gh[posu]_|(?:github|dckr)_pat_|glpat-|xox[abprs]-|nvapi-|AIza"
        r"|sk-(?:proj-|ant-|[A-Za-z0-9]{12})|ya29\.(?:c\.)?|GOCSPX-|wandb_v1_)[\w-]{16,}|\beyJ\w{10,}\.eyJ[\w.-]{20,})",
    ),
)
# What stands in for a credential: $(NAME), ${NAME}, $NAME, {name}, <name> or a mask.
PLACEHOLDER = r"^(\$[({].*|\$[A-Z_][A-Z0-9_]*|\{.*\}|<.*>|\*+|%s|\[redacted\])$"


def is_credential(name: str, value: str) -> bool:
    """Whether the name says that the value is one."""
    pair = f"{name}={value}"
    return bool(re.search(NAME, name) and (re.search(ALWAYS, pair) or not re.search(ORDINARY, pair)))


def credentials_in(text: str, *, python: bool = False) -> Iterator[str]:
    """The parts of a text that are credentials by their shape, or by a name before them."""
    lower = text.lower()
    for words, shape in SHAPES:
        if any(word in lower for word in words.split()):
            yield from (found for found in re.findall(shape, text, re.ASCII) if not re.search(PLACEHOLDER, found))
    for pattern in PYTHON_ASSIGNMENTS if python else ASSIGNMENTS:
        for name, written in re.findall(pattern, text, re.ASCII):
            value = written.strip("'\"")
            stands_in = re.search(CODE, f"{name}={written}") or re.search(PLACEHOLDER, value)
            pair = f"{name}={value}"
            is_words = python and re.search(PYTHON_WORDS, pair) and not re.search(ALWAYS, pair.lower())
            if is_credential(name, value) and not (stands_in or is_words):
                yield value


def credentials_among(arguments: Iterable[str]) -> Iterator[str]:
    """Those, and the values of `name=value`, `--name=value` and `--name value`."""
    previous = ""
    for word in arguments:
        name, equals, value = word.partition("=")
        if equals and is_credential(name, value.strip("'\"")):
            yield value.strip("'\"")
        elif re.fullmatch("-[^=]*", previous) and not word.startswith("--") and is_credential(previous, word):
            yield word
        yield from credentials_in(word)
        previous = word


def is_secret_variable(name: str, value: str) -> bool:
    return is_credential(name, value) or any(credentials_in(value)) or bool(re.search(KEY_HEADER, value))
