"""`pilothouse recipes`."""

import dataclasses
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson
from pilothouse.cli.output import print_json, print_table
from pilothouse.errors import InputError
from pilothouse.planning.catalogue import Entry, describe
from pilothouse.values.recipes import all_recipes
from pilothouse.values.tables import platform_name


def recipes(
    text: Annotated[str, typer.Argument(help="List only names that contain this.", show_default=False)] = "",
    platform: Annotated[str | None, typer.Option("--platform", "--gpu", "-g", help="List only this platform.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the recipes, with their GPUs, layout and the throughput that NVIDIA published."""
    wanted = platform_name(platform) if platform else None
    chosen = [r for r in all_recipes() if wanted in (None, r.platform) and text.lower().replace("_", "-") in r.name]
    if not chosen:
        raise InputError(f"no recipe's name contains {text!r}; leave it out to see them all")
    entries = describe(chosen)
    if as_json:
        print_json([dataclasses.asdict(entry) for entry in entries])
        return
    print_table(("Recipe", "Platform", "GPUs", "Layout", "Batch", "Tokens/s/GPU", "Container"), map(_row, entries))
    print("Throughput is published by NVIDIA, for that container. *: with other settings or GPUs; --json lists them.")


def _row(entry: Entry) -> tuple[object, ...]:
    tokens = entry.published_tokens_per_s_per_gpu
    speed = f"{tokens:,.0f}{'*' * bool(entry.published_differences)}" if tokens else ""
    sizes = (entry.gpus, entry.layout_label, entry.global_batch_size or "")
    return (entry.name, entry.platform, *sizes, speed, entry.published_container)
