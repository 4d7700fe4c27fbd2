"""The site file, which holds what a team's GPUs cost."""

import os
import re
from pathlib import Path

import platformdirs

from pilothouse.errors import InputError
from pilothouse.files.text import read_text
from pilothouse.files.yaml_files import parse_yaml

MAX_PRICE = 1000


def price_for(given: str | None) -> float | None:
    """Dollars for one GPU-hour: from --price, or else from the site file."""
    if given is not None:
        return _parse_price(given, "--price")
    named = os.environ.get("PILOTHOUSE_SITE")
    path = Path(os.path.expanduser(named)) if named else platformdirs.user_config_path("pilothouse") / "site.yaml"
    if not (named or os.path.exists(path)):
        return None
    site = parse_yaml(read_text(path), f"the site file {path}") or {}
    if not isinstance(site, dict):
        raise InputError(
            f"the site file {path} holds {site!r:.60}, which is no map; write a line such as `price: 4.25`"
        )
    if other := next((key for key in site if key != "price"), None):
        raise InputError(f"the site file {path} has {other!r:.60}, and takes only price; give values with -f")
    return None if site.get("price") is None else _parse_price(str(site["price"]), f"in {path}, price")


def dollars(amount: float) -> str:
    return f"${amount:,.{0 if amount >= 100 else 2}f}"


def _parse_price(text: str, what: str) -> float:
    number = re.fullmatch(r"\$?([0-9]{1,4}(?:\.[0-9]{1,17})?|\.[0-9]{1,17})", text.strip())
    if not number or not 0 < float(number[1]) <= MAX_PRICE:
        raise InputError(
            f"{what} {text!r:.40} is not the dollars for one GPU-hour, above 0 and up to {MAX_PRICE}; write 4.25"
        )
    return float(number[1])
