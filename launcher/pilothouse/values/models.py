"""Turning `--model` into values. It takes a built-in model's name, a Hugging Face name, a folder or a config.json."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.text import read_text
from pilothouse.values.inputs import value_of
from pilothouse.values.phases import Entry, entries_of, has_phases
from pilothouse.values.recipes import for_another_model
from pilothouse.values.tables import yaml_table
from pilothouse_pod.records.formatting import did_you_mean
from pilothouse_pod.spec.model_config import TEXT_MODEL_OF

_WEIGHTS = ("weights", "finetune.source")
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
# What a multimodal config may say once for all its parts.
_OF_THE_WHOLE = ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")


def with_model(request: Request, model: str) -> Request:
    """A Hugging Face name or a folder also supplies the weights and the tokenizer, if the run needs and lacks them.

    In a programme, the run is the first phase. The others take all three from it.
    """
    model = re.sub(r"^(hf://|https://huggingface\.co/)", "", model.strip())
    typed = dataclasses.replace(request, site="", documents=())
    if "training.modelConfig" in dict(request.set_files) or _has(typed, "model", "modelConfig"):
        raise InputError(f"--model {model:.100} and --set or --set-file both name the model; keep one")
    entries = entries_of(request)
    first = _as_request(entries[0] if entries else {})
    if _has(first, "modelConfig"):
        raise InputError(f"--model {model:.100} and the first phase's modelConfig both name the model; keep one")
    typed, run = typed.over(first), dataclasses.replace(request, documents=(*request.documents, *first.documents))
    if _in_catalogue(model) != _in_catalogue(str(value_of(request, "training.model"))):
        request = for_another_model(request)
    return request.with_values(_values_for(model, run, typed), "--model")


def _as_request(entry: Entry) -> Request:
    return Request(name="").with_values(entry)


def _values_for(model: str, request: Request, typed: Request) -> dict[str, Any]:
    # Weights in a values file belong to that file's model, so replacing the model replaces them too.
    replaces = _has(request, "model", "modelConfig") and _has(request, *_WEIGHTS) and not _has(typed, *_WEIGHTS)
    is_new = value_of(request, "training.weights") == "random"
    replaces = replaces and not is_new
    values: dict[str, Any]
    name = _in_catalogue(model)
    if name and not os.path.exists(os.path.expanduser(model)):
        values = {"training.model": name, "training.modelConfig": None}
        repo = yaml_table("models.yaml")[name].get("hubRepo")
        is_other = _in_catalogue(str(value_of(request, "training.model"))) != name
        if (replaces and is_other) or _continues(request, repo):
            values |= _weights(repo)
        return values

    config, source = _find(model, value_of(request, "workload.hfToken"))
    if not config.strip():  # the chart would take it for unset, and train its default model
        raise InputError(f"the config of --model {model} is empty; download or write it again")
    values = {"training.modelConfig": _text_model(config)}
    finetunes = value_of(request, "training.task") in ("sft", "lora", "dpo")
    if source and (replaces or is_new or not _has(request, *_WEIGHTS)):
        if replaces or (finetunes and not _has(request, "checkpoint.pretrained")) or _continues(request, source):
            values |= _weights(source)
        elif (finetunes or _has(request, "data.raw", "data.paths")) and not _has(request, "data.tokenizer"):
            values["training.data.tokenizer"] = source
    elif not source and _has(request, "data.raw") and not _has(request, "data.tokenizer"):
        beside = Path(os.path.expanduser(model)).absolute().with_name("tokenizer.json")
        if model.endswith("config.json") and os.path.isfile(beside) and (is_new or not _has(request, *_WEIGHTS)):
            values["training.data.tokenizer"] = str(beside.parent)
    return values


def _continues(request: Request, source: str | None) -> bool:
    """Whether the run is to learn from text, names a model that has weights, and has not said what it starts from."""
    trains = value_of(request, "training.mode") == "train" or has_phases(request)
    trains = trains and value_of(request, "training.engine") != "custom"
    said = _has(request, *_WEIGHTS, "checkpoint.pretrained", "checkpoint.loadFrom")
    if not (source and trains and _has(request, "data.raw", "data.paths")) or said:
        return False
    if os.path.isdir(source) and not any(next(Path(source).glob(each), None) for each in _WEIGHT_FILES):
        return False
    if value_of(request, "training.data.tokenizer") not in (None, "", source):
        raise InputError(
            f"--model {source} has weights, and training.data.tokenizer may not be theirs; add --set "
            f"training.weights={source} to train them further, or --set training.weights=random for a new model"
        )
    return True


def _text_model(text: str) -> str:
    """The text model of a multimodal config, if we size its family. Any other text is left for the chart to judge."""
    try:
        whole = json.loads(text.removeprefix("\ufeff"))
        kind, (name,), own = f"{whole['model_type']}_text", whole["architectures"], {**whole["text_config"]}
        family = yaml_table("families.yaml")[kind]
    except (ValueError, LookupError, TypeError, RecursionError):
        return text
    inherited = {key: value for key, value in whole.items() if key in _OF_THE_WHOLE and own.get(key) is None}
    classes = {"model_type": kind, "architectures": [f"{family['class']}ForCausalLM"], TEXT_MODEL_OF: name}
    return json.dumps(own | inherited | classes, indent=2)


def _has(request: Request, *keys: str) -> bool:
    return any(value_of(request, f"training.{key}") for key in keys)


def _weights(source: str | None) -> dict[str, Any]:
    return {"training.weights": source, "training.finetune.source": None}


def _in_catalogue(model: str) -> str | None:
    bare = re.sub("[^a-z0-9/]", "", model.lower())
    return next((name for name in yaml_table("models.yaml") if name.replace("_", "") == bare), None)


def _find(model: str, token: Any) -> tuple[str, str]:
    """The config's text, and the name or folder that holds the weights. That is empty if there is only a config."""
    # os.path, because pathlib raises for an unknown ~user or a name that is too long.
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        if not (path / "config.json").exists() and (path / "adapter_config.json").exists():
            raise InputError(f"--model {model} is an adapter; name a whole model, such as `export --merge` writes")
        return read_text(path / "config.json"), str(path.absolute())
    if os.path.isfile(path) or model == "-" or model.lower().endswith(".json"):
        has_weights = path.name == "config.json" and any(path.parent.glob("*.safetensors"))
        return read_text(model), str(path.parent.absolute()) if has_weights else ""
    name = model.removesuffix("/")
    if re.fullmatch(r"\w[-\w.]*/\w[-\w.]*", name):
        return read_text(config_of(name, token)), name
    hint = did_you_mean(model.lower(), yaml_table("models.yaml")) or "write ORG/NAME as on Hugging Face"
    raise InputError(f"--model {model!r:.100} is no file or folder, and not in the catalogue; {hint}")


def config_of(name: str, token: str | None = None) -> str:
    """The path of a model's config.json, in the user's cache."""
    from huggingface_hub import hf_hub_download

    try:
        return str(hf_hub_download(name, "config.json", token=token or None))
    except Exception as error:  # the client's errors differ between its releases, and some are its HTTP library's
        status = getattr(getattr(error, "response", None), "status_code", None)
        why = f"answered {status}" if status else f"cannot be reached ({type(error).__name__})"
        raise InputError(
            f"--model {name} is not a local folder, and Hugging Face {why}; check the name, set HF_TOKEN for a gated "
            "model, or give its config.json"
        ) from error
