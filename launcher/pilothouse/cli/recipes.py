"""`pilothouse recipes`, `render` and `command`. The last two accept --dry-run, though they never change anything."""

import dataclasses
import shlex
from collections.abc import Sequence
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson, DryRun, OnePhase, takes_recipe
from pilothouse.cli.output import print_json, print_notices, print_table
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.planning.catalogue import RecipeSummary, describe
from pilothouse.text import printable
from pilothouse.values import rendering
from pilothouse.values.origins import Origin, origins
from pilothouse.values.phases import index_of, texts_once
from pilothouse.values.rank_preview import RankPreview, preview
from pilothouse.values.recipes import all_recipes
from pilothouse.values.tables import platform_name
from pilothouse_pod.spec.engines import engine_of


def recipes(
    text: Annotated[str, typer.Argument(help="List only names that contain this.", show_default=False)] = "",
    platform: Annotated[str | None, typer.Option("--platform", "--gpu", "-g", help="List only this platform.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the recipes, with their GPUs, layout and the throughput that NVIDIA published."""
    wanted = platform_name(platform) if platform else None
    part = text.lower().replace("_", "-")
    chosen = [recipe for recipe in all_recipes() if wanted in (None, recipe.platform) and part in recipe.name]
    if not chosen:
        raise InputError(f"no recipe's name contains {text!r}; leave it out to see them all")
    entries = describe(chosen)
    if as_json:
        print_json([dataclasses.asdict(entry) for entry in entries])
        return
    print_table(("Recipe", "Platform", "GPUs", "Layout", "Batch", "Tokens/s/GPU", "Container"), map(_row, entries))
    print("Tokens/s/GPU is NVIDIA's published figure, measured in the container shown.")
    print("* NVIDIA used other settings or GPUs; --json lists the differences.")


def _row(entry: RecipeSummary) -> tuple[object, ...]:
    tokens = entry.published_tokens_per_s_per_gpu
    mark = "*" if entry.published_differences else ""
    speed = f"{tokens:,.0f}{mark}" if tokens else ""
    sizes = (entry.gpus, entry.layout_label, entry.global_batch_size or "")
    return (entry.name, entry.platform, *sizes, speed, entry.published_container)


@takes_recipe()
def render(request: Request, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Print the manifests, as `helm template` would."""
    phases = rendering.render_all(request)
    print_notices(texts_once({each.run.phase.name: each.run.notices for each in phases}))
    rendered = rendering.render_whole(request) if phases[1:] else phases[0]
    if as_json:
        print_json(rendered.objects)
    else:
        print(rendered.text, end="")


@takes_recipe()
def command(
    request: Request,
    with_origins: Annotated[
        bool, typer.Option("--origins", "--explain", help="Also say where each value came from.")
    ] = False,
    phase: OnePhase = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Print rank 0's trainer command and environment, with secrets masked. A programme has one for each phase."""
    print_commands(request, as_json, with_origins=with_origins, phase=phase)


def print_commands(request: Request, as_json: bool, *, with_origins: bool = False, phase: str | None = None) -> None:
    phases = rendering.render_all(request)
    if engine_of(phases[0].run).only_probes:
        raise InputError("the probe engine starts no trainer, so it has no command; `pilothouse render` shows its pods")
    if phase is not None:
        phases = [phases[index_of(phase, [each.run.phase.name for each in phases])]]
    print_notices(texts_once({each.run.phase.name: rendering.planning_notices(each.run) for each in phases}))
    documents = []
    for rendered in phases:
        name, rank = rendered.run.phase.name, preview(rendered)
        found = origins(request, rendered) if with_origins else []
        more = {"origins": [dataclasses.asdict(each) for each in found]} if found else {}
        notices = rendering.planning_notices(rendered.run)
        documents.append(({"name": name} if name else {}) | dataclasses.asdict(rank) | {"notices": notices} | more)
        if not as_json:
            if name:
                print(f"# Phase {name}" if rendered is phases[0] else f"\n# Phase {name}")
            _print_command(rendered, rank, found)
    if as_json:
        print_json({"phases": documents} if name and phase is None else documents[0])


def _print_command(rendered: rendering.Rendered, rank: RankPreview, found: Sequence[Origin]) -> None:
    width = min(max((len(each.key) + len(each.value) for each in found), default=0), 60) + 2
    for each in found:  # as comments, so that the whole is still a script
        setting = f"{each.key}: {each.value}"
        print(printable(f"# {setting:<{width}}  from {each.origin}"))
    for name, value in rank.env.items():
        print(f"export {name}={shlex.quote(value)}")
    if rank.unset:
        print("unset", *rank.unset)
    if rank.final_settings:
        print("# In the pod, these are set last:", *(word.replace("\n", " ") for word in rank.final_settings))
    lines = [shlex.join([*rank.wrapper, "python3" if engine_of(rendered.run).built_in else "bash", rank.argv[0]])]
    for word in rank.argv[1:]:
        if word.startswith("--") or "=" in word or len(lines) == 1:
            lines.append(shlex.quote(word))
        else:
            lines[-1] += f" {shlex.quote(word)}"
    print(" \\\n  ".join(lines))
