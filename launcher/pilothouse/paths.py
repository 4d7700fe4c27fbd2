"""Where the chart and the recipes are: inside the installed package, or in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
CHECKOUT = None if (_PACKAGE / "chart").is_dir() else _PACKAGE.parents[1]
CHART = CHECKOUT / "charts" / "llama-pretrain" if CHECKOUT else _PACKAGE / "chart"
RECIPES = CHECKOUT / "recipes" if CHECKOUT else _PACKAGE / "recipe_files"
RUNTIME = CHART / "charts" / "runtime" / "pilothouse_pod"
DATA = CHART / "charts" / "resolver" / "data"
LAUNCHER_DATA = _PACKAGE / "data"  # what no template reads


def tools_folder() -> Path:
    """For the programs that we fetch."""
    import platformdirs

    return CHECKOUT / ".tools" if CHECKOUT else platformdirs.user_cache_path("pilothouse")
