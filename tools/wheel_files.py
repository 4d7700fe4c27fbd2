"""Build hook that puts the chart and the recipes inside the wheel. An editable install uses the checkout's."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WheelFiles(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        # From a copy, because Hatch takes each file once and pilothouse_pod is both a package and part of the chart.
        self._copies = tempfile.TemporaryDirectory()
        for source, target in (("charts/llama-pretrain", "chart"), ("recipes", "recipe_files")):
            copy = Path(self._copies.name, target)
            shutil.copytree(Path(self.root, source), copy, ignore=shutil.ignore_patterns("__pycache__"))
            build_data["force_include"][str(copy)] = f"pilothouse/{target}"
