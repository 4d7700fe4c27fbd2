"""Finding recipes: short values files, filed by platform."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

from pilothouse.clients.request import Request, ValuesFile, origin_of
from pilothouse.errors import InputError
from pilothouse.paths import RECIPES
from pilothouse.values.inputs import read_values_file
from pilothouse.values.site import read_site
from pilothouse.values.tables import platform_name
from pilothouse.yaml_files import parse_yaml
from pilothouse_pod.records.formatting import did_you_mean

DEFAULT_PLATFORM = "a4x"
HEADLINE = "llama31-405b-fp8mx"
_SHIPPED = "the recipe "  # the origin of a recipe's values, before its name
_LAYOUT_KEYS = ("parallelism", "microBatchSize", "recompute")


@dataclass(frozen=True, order=True)
class Recipe:
    platform: str
    name: str
    path: Path


def all_recipes() -> list[Recipe]:
    return sorted(Recipe(path.parent.name, path.stem, path) for path in RECIPES.glob("*/*.yaml"))


def request_for(recipe: str | None, platform: str | None = None, prefer: str = DEFAULT_PLATFORM) -> Request:
    """A request for a recipe's name, a values file, or with None the chart's defaults.

    With no platform, a name is looked up on `prefer` and then on the site's platform, or the default one.
    """
    site = read_site()
    platform = platform_name(platform) if platform else None
    if recipe is None:
        request = Request(name=HEADLINE)
    elif is_file(recipe):
        text = read_values_file(recipe)
        if not parse_yaml(text, recipe):
            raise InputError(f"{recipe} holds no values; for the default run, name the recipe {HEADLINE}")
        request = Request(name=release_name(Path(recipe).stem), documents=(text,))
    else:
        if platform:
            platforms = [platform]
        elif prefer == DEFAULT_PLATFORM:
            platforms = [site.platform or DEFAULT_PLATFORM]
        else:
            platforms = [prefer, site.platform or DEFAULT_PLATFORM]
        if "local" in platforms:  # it runs the H100 presets, which are filed under a3ultra
            platforms.append("a3ultra")
        found = _find(recipe, platforms)
        request = Request(name=found.name, documents=(ValuesFile.of(found.path.read_text(), _SHIPPED + found.name),))
    request = dataclasses.replace(request, site=site.values)
    return request.with_values({"platform": platform}, "--platform") if platform else request


def for_another_model(request: Request) -> Request:
    """A recipe's phases have layouts and a chat tokenizer, for plain Helm. They suit only the recipe's own model."""

    def stripped(document: str) -> str:
        values = parse_yaml(document, "values") if origin_of(document).startswith(_SHIPPED) else {}
        if "phases" not in values:
            return document
        for entry in values["phases"]:
            entry["training"] = {key: each for key, each in entry["training"].items() if key not in _LAYOUT_KEYS}
            entry["training"].get("data", {}).pop("tokenizer", None)
        return Request(name="").with_values(values, origin_of(document)).documents[0]

    return dataclasses.replace(request, documents=tuple(map(stripped, request.documents)))


def is_file(recipe: str | None) -> bool:
    return recipe is not None and (
        recipe == "-" or "/" in recipe or recipe.lower().endswith((".yaml", ".yml", ".json"))
    )


def release_name(text: str) -> str:
    name = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    return (name if name[:1].isalpha() else f"run-{name}")[:40].rstrip("-")


def _find(name: str, platforms: list[str]) -> Recipe:
    def bare(text: str) -> str:
        return re.sub("[^a-z0-9]", "", text.lower()).replace("mxfp8", "fp8mx")

    recipes = all_recipes()
    named = {recipe.platform: recipe for recipe in recipes if bare(recipe.name) == bare(name)}
    for platform in platforms:
        if platform in named:
            return named[platform]
    if named:
        here = f". `pilothouse rehearse {name}` tries a small copy of it here" if platforms[0] == "local" else ""
        raise InputError(f"there is no recipe {name} for {platforms[0]}; use --platform {' or '.join(named)}{here}")
    names = sorted({recipe.name for recipe in recipes if recipe.platform in platforms})
    close = [known for known in names if bare(name) and bare(name) in bare(known)][:4]
    hint = f"did you mean {' or '.join(close)}?" if close else did_you_mean(name.lower(), names)
    advice = f"{hint} `pilothouse recipes` lists them all".lstrip()
    raise InputError(f"there is no recipe {name} for {platforms[0]}; {advice}")
