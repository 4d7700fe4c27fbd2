"""The site file: a team's default values for every recipe, and the price of its GPUs."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import yaml

from pilothouse.clients.helm import no_such_value, unknown_keys
from pilothouse.clients.request import ValuesFile
from pilothouse.errors import InputError
from pilothouse.values.inputs import read_values_file
from pilothouse.values.tables import platform_name
from pilothouse.yaml_files import parse_yaml

MAX_PRICE = 1000
# Helm would replace these lists with the run's own. Under `site`, the chart merges them.
MERGED = {"workload": ("envs",), "network": ("ncclSettings",), "volumes": ("mounts", "gcsMounts", "pvcMounts")}
_Pairs = list[tuple[yaml.Node, yaml.Node]]


@dataclass(frozen=True)
class SiteFile:
    values: str = ""  # for `Request.site`
    platform: str = ""
    price: float | None = None


def read_site() -> SiteFile:
    named = os.environ.get("PILOTHOUSE_SITE")
    path = Path(os.path.expanduser(named)) if named else platformdirs.user_config_path("pilothouse") / "site.yaml"
    if not (named or os.path.exists(path)):
        return SiteFile()
    try:
        text = read_values_file(path)
    except InputError as error:
        raise InputError(f"the site file cannot be used: {error}") from error
    if not (values := parse_yaml(text, str(path))):
        return SiteFile()
    price = values.pop("price", None)
    for key in unknown_keys(values):
        raise InputError(f"in the site file {path}, {no_such_value(key[:100], also=('price',))}")
    if "site" in values:
        raise InputError(
            f"the site file {path} sets site, which is an internal value; use the usual keys, such as workload.envs"
        )
    try:
        platform = platform_name(str(values["platform"])) if values.get("platform") else ""
    except InputError as error:
        raise InputError(f"in the site file {path}, {error}") from error
    return SiteFile(
        values=ValuesFile.of(_for_helm(text), f"the site file {path}") if values else "",
        platform=platform,
        price=None if price is None else _parse_price(str(price), f"in {path}, price"),
    )


def _for_helm(text: str) -> str:
    """Drop `price` and move the merged lists under `site`. Working on YAML nodes keeps each value as it was written."""
    root = yaml.compose(text, yaml.SafeLoader)
    assert root
    _take(root, "price")
    lists = _take(root, "tolerations")
    for key, section in root.value:
        lists += _take(section, *MERGED.get(key.value, ()))
    root.value.append((yaml.ScalarNode("tag:yaml.org,2002:str", "site"), yaml.MappingNode(root.tag, lists)))
    return str(yaml.serialize(root, allow_unicode=True))


def _take(node: yaml.Node, *keys: str) -> _Pairs:
    if not isinstance(node, yaml.MappingNode):
        return []
    yaml.SafeLoader("").flatten_mapping(node)  # `<<`
    pairs = {key.value: (key, value) for key, value in node.value}
    node.value = [pair for key, pair in pairs.items() if key not in keys]
    return [pair for key, pair in pairs.items() if key in keys]


def price_for(given: str | None) -> float | None:
    """Dollars for one GPU-hour: from --price, or else from the site file."""
    return read_site().price if given is None else _parse_price(given, "--price")


def dollars(amount: float) -> str:
    return f"${amount:,.0f}" if amount >= 100 else f"${amount:,.2f}"


def _parse_price(text: str, what: str) -> float:
    number = re.fullmatch(r"\$?([0-9]{1,4}(?:\.[0-9]{1,17})?|\.[0-9]{1,17})", text.strip())
    if not number or not 0 < float(number[1]) <= MAX_PRICE:
        raise InputError(
            f"{what} {text!r:.40} must be the dollars for one GPU-hour, above 0 and at most {MAX_PRICE}; "
            "for example, write 4.25"
        )
    return float(number[1])
