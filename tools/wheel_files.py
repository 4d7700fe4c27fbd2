"""Build hook that puts the charts and the recipes inside the wheel. An editable install uses the checkout's."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each folder of the repository, and its name under pilothouse/ in the wheel.
FOLDERS = {"charts/llama-pretrain": "chart", "charts/keeper": "keeper_chart", "recipes": "recipe_files"}


class WheelFiles(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        # From a copy, because Hatch takes each file once, and two of the packages are also parts of the charts.
        # The copy also turns the keeper's symbolic links into files.
        self._copies = tempfile.TemporaryDirectory()
        for source, target in FOLDERS.items():
            copy = Path(self._copies.name, target)
            shutil.copytree(Path(self.root, source), copy, ignore=shutil.ignore_patterns("__pycache__"))
            build_data["force_include"][str(copy)] = f"pilothouse/{target}"
