"""What each recipe resolves to."""

import dataclasses
import re
from dataclasses import dataclass

from pilothouse.planning.cost.published import Published, published_for
from pilothouse.values.recipes import Recipe
from pilothouse.values.rendering import resolve_many
from pilothouse_pod.spec.run import Run


@dataclass(frozen=True, kw_only=True)
class RecipeSummary:
    name: str
    platform: str
    engine: str
    model: str | None
    task: str
    precision: str
    gpus: int
    global_batch_size: int
    layout: dict[str, int]
    layout_label: str
    published_tokens_per_s_per_gpu: float | None
    published_tflops_per_gpu: float | None
    published_container: str | None
    published_differences: list[str]  # settings of the published run that are not this recipe's


def describe(recipes: list[Recipe]) -> list[RecipeSummary]:
    """Each recipe is really resolved, so that the list cannot drift from what it runs."""
    return list(map(_entry, recipes, resolve_many([recipe.path.read_text() for recipe in recipes])))


def _entry(recipe: Recipe, run: Run) -> RecipeSummary:
    published = _closest_row(run)
    row = published.row if published else None
    label = run.layout.label() + (" FSDP" if run.tuning.fsdp else "")
    return RecipeSummary(
        name=recipe.name,
        platform=recipe.platform,
        engine=run.engine,
        model=run.model.name if run.model else None,
        task=run.task,
        precision=run.precision,
        gpus=run.gpus,
        global_batch_size=run.global_batch_size,
        layout={size: getattr(run.layout, size) for size in ("tp", "pp", "cp", "vp", "ep")} | {"dp": run.dp},
        layout_label=label if run.model else "",
        published_tokens_per_s_per_gpu=row.tokens_per_s_per_gpu if row else None,
        published_tflops_per_gpu=row.tflops_per_gpu if row else None,
        published_container=row.container if row else None,
        published_differences=_differences(published),
    )


def _closest_row(run: Run) -> Published | None:
    """The published row for the image (26.06.01) or for its release (26.06), whichever differs less from the run."""
    release = re.sub(r"(:\d\d\.\d\d)\.\d+$", r"\1", run.image)
    rows = (published_for(dataclasses.replace(run, image=image)) for image in (run.image, release))
    return min(rows, key=lambda row: len(_differences(row)))


def _differences(published: Published | None) -> list[str]:
    return [str(item) for item in published.differences if item.setting != "container"] if published else []
