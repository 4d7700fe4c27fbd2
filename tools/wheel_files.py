"""Build hook that puts the chart and the recipes inside the wheel. An editable install uses the checkout's."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WheelFiles(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        for source, target in (("charts/llama-pretrain", "pilothouse/chart"), ("recipes", "pilothouse/recipe_files")):
            folder = Path(self.root, source)
            for path in folder.rglob("*"):
                if path.is_file() and "__pycache__" not in path.parts:
                    build_data["force_include"][str(path)] = f"{target}/{path.relative_to(folder)}"
