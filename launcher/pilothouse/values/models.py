"""`--model`: a catalogue name, a Hub name, a folder or a config.json, as values."""

import re
from pathlib import Path
from typing import Any

from pilothouse.clients import hub
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.files.text import read_text
from pilothouse.values.inputs import value_of
from pilothouse.values.tables import yaml_table
from pilothouse_pod.formats.wording import did_you_mean


def with_model(request: Request, model: str) -> Request:
    """Weights and a tokenizer come with a Hub name or a folder, where the run needs them and names none."""
    model = re.sub(r"^(hf://|https://huggingface\.co/)", "", model.strip())
    if not Path(model).expanduser().exists() and (name := _in_catalogue(model)):
        return request.with_values({"training.model": name, "training.modelConfig": None})
    config, source = _find(model, value_of(request, "workload.hfToken"))
    values: dict[str, Any] = {"training.modelConfig": config}

    def has(*keys: str) -> bool:
        return any(value_of(request, f"training.{key}") for key in keys)

    tunes = value_of(request, "training.task") in ("sft", "lora")
    if source and not has("weights", "finetune.source"):
        if tunes and not has("checkpoint.pretrained"):
            values["training.weights"] = source
        elif (tunes or has("data.raw", "data.paths")) and not has("data.tokenizer"):
            values["training.data.tokenizer"] = source
    return request.with_values(values)


def _in_catalogue(model: str) -> str | None:
    bare = re.sub("[^a-z0-9/]", "", model.lower())
    return next((name for name in yaml_table("models.yaml") if name.replace("_", "") == bare), None)


def _find(model: str, token: Any) -> tuple[str, str]:
    """The config's text, and the name or folder that has the rest; empty for a config alone."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        if not (path / "config.json").exists() and (path / "adapter_config.json").exists():
            raise InputError(f"--model {model} is an adapter; name a whole model, such as `export --merge` writes")
        return read_text(path / "config.json"), str(path.absolute())
    if path.is_file() or model == "-" or model.lower().endswith(".json"):
        whole = path.name == "config.json" and any(path.parent.glob("*.safetensors"))
        return read_text(model), str(path.parent.absolute()) if whole else ""
    if re.fullmatch(r"\w[-\w.]*/\w[-\w.]*", name := model.removesuffix("/")):
        return read_text(hub.config_of(name, token)), name
    hint = did_you_mean(model.lower(), yaml_table("models.yaml")) or "write ORG/NAME as on Hugging Face"
    raise InputError(f"--model {model!r:.100} is no file or folder, and not in the catalogue; {hint}")
