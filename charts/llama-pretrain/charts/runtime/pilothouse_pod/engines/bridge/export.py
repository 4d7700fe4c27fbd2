"""Converts a Megatron-Bridge checkpoint to a Hugging Face model or a PEFT adapter, a weight at a time.

AutoBridge's own exports hold the whole model, and need the source's weights, which pre-training does not have. Here
the model has no weights: each of Bridge's conversion tasks gets its own from the checkpoint when its turn comes.
"""

import dataclasses
import functools
import json
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pilothouse_pod.checkpoints.checksums import ChecksumError
from pilothouse_pod.engines import hf_folder
from pilothouse_pod.engines.bridge import rope
from pilothouse_pod.engines.bridge.model import model_without_weights, open_bridge, provider_of
from pilothouse_pod.engines.bridge.saved import ARITHMETIC, HOLDS_GRADIENTS, Saved, fields_of, saved_in
from pilothouse_pod.engines.bridge.stored_weights import MeanWeights, StoredWeights, WeightError
from pilothouse_pod.engines.tensor_files import in_threads
from pilothouse_pod.records.exit_codes import refuse
from pilothouse_pod.records.export_record import UNEXPRESSED, reject
from pilothouse_pod.records.log_lines import say
from pilothouse_pod.spec.settings import NO_MEAN_OF_ADAPTERS

_ALSO_COMPARED = (*ARITHMETIC, "moe_ffn_hidden_size", "rotary_interleaved", "layernorm_zero_centered_gamma")


def export(
    checkpoints: Sequence[str], folder: Path, *, model: str, base: str, name: str, merge: bool, code: str | None
) -> None:
    """Several checkpoints are averaged.

    `model` has the config. For an adapter, `base` holds the imported weights, and `name` says whose they are.
    """
    from megatron.bridge.training.model_load_save import temporary_distributed_context

    saved, *others = map(_usable, checkpoints)
    if others:
        _require_one_model([saved, *others], fields_of(provider_of(open_bridge(model, code)), *_ALSO_COMPARED))
    adapter = saved.config.get("peft")
    whole = _usable(base) if adapter else saved
    alone = bool(adapter) and not merge
    config, changed, unexpressed = _as_trained(model, saved.config["model"], code)
    if alone and changed:  # it is loaded on its base's config
        _, changed_in_base, _ = _as_trained(model, whole.config["model"], code)
        unexpressed = [word for word in changed if word not in changed_in_base]
    for word in unexpressed:
        say(f"warning: the run had {word}, which the export's config does not say")
    if unexpressed:
        (folder / UNEXPRESSED).write_text(" ".join(unexpressed))
    with tempfile.TemporaryDirectory() as config_folder, temporary_distributed_context("gloo"):
        hf_folder.write_json(Path(config_folder, "config.json"), config)
        opened = open_bridge(config_folder, code)
        bridge = type(opened).from_hf_config(opened.hf_pretrained.config)
        bridge.trust_remote_code = code is not None
        # Not the model that the checkpoint records: one process cannot follow its pipeline, graphs or precision.
        chunks = model_without_weights(provider_of(opened))
        try:
            if alone:
                lora = _add_adapter(chunks, saved)
                bridge.save_hf_adapter(chunks, folder, lora, base_model_name_or_path=name, show_progress=False)
                return
            stored = MeanWeights([whole, *others], chunks[0]) if others else StoredWeights(whole, chunks[0])
            if adapter:
                _add_adapter(chunks, saved)
            if any(each.interleaved for each in (whole, *others)):
                say("the experts' rows were saved interleaved, and are put back in order")
            _write_model(bridge, chunks, stored, folder, config)
        except (ChecksumError, EOFError) as error:
            sys.exit(reject(f"its checkpoint is damaged: {error}"))
        except WeightError as error:
            sys.exit(refuse(f"{error}, so it is not the model of {model}; export it with the values of its own run"))


def _usable(folder: str) -> Saved:
    saved = saved_in(folder)
    if not saved:
        sys.exit(refuse(f"{folder} has no run_config.yaml, so Megatron-Bridge did not write it"))
    if saved.holds_gradients:
        way_out = "raise training.steps by 1 and deploy its run again, which takes the true ones from the optimizer"
        sys.exit(refuse(f"{saved.path} {HOLDS_GRADIENTS}; {way_out}"))
    return saved


def _require_one_model(checkpoints: Sequence[Saved], fields: Collection[str]) -> None:
    """Weights of the same shapes may still be of models that compute differently, as with another RoPE."""
    first = checkpoints[0]
    for saved in checkpoints:
        if saved.config.get("peft"):
            sys.exit(refuse(f"{saved.path} holds an adapter, and {NO_MEAN_OF_ADAPTERS}"))
        for field in fields:
            ours, theirs = _in_effect(first, field), _in_effect(saved, field)
            if ours != theirs:
                how = f"model.{field} is {ours} in {first.path}, and {theirs} in {saved.path}"
                sys.exit(refuse(f"the checkpoints are of different models: {how}; average those of one model"))


def _in_effect(saved: Saved, field: str) -> Any:
    switch = {"rope_scaling_factor": "rope_scaling", "moe_ffn_hidden_size": "num_moe_experts"}.get(field, field)
    return saved.get(f"model.{field}") if saved.get(f"model.{switch}") else None


def _write_model(
    bridge: Any, chunks: list[Any], stored: StoredWeights | MeanWeights, folder: Path, config: dict[str, Any]
) -> None:
    import torch

    tasks = bridge._model_bridge.build_conversion_tasks(bridge.hf_pretrained, [chunks[0].module])
    if not all(tasks):
        sys.exit(refuse("Megatron-Bridge has no Hugging Face name for a weight of this model; try a newer image"))

    def converted(weights: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        filled = (dataclasses.replace(task, param_weight=weight) for task, weight in zip(tasks, weights, strict=True))
        for each in bridge.export_hf_weights(chunks, cpu=False, show_progress=False, conversion_tasks=filled):
            yield each[0], each[1]

    def read(task: Any) -> Any:
        return stored.read(task.param_name.replace(".to_wrap.", "."), task.param_weight)

    with torch.no_grad():
        try:
            outline = list(converted(task.param_weight.to("meta") for task in tasks))
        except (NotImplementedError, RuntimeError):  # a mapping looks at the numbers, so it gets the placeholders
            outline = [(name, each.to("meta")) for name, each in converted(task.param_weight for task in tasks)]
        reads = [(task.param_weight.nbytes, functools.partial(read, task)) for task in tasks]
        hf_folder.write_model(folder, config, outline, converted(in_threads(reads, at_once=3)))


def _as_trained(model: str, trained: dict[str, Any], code: str | None) -> tuple[dict[str, Any], list[str], list[str]]:
    """The model's config.json with what overrides changed, those changes, and the ones for which it has no key."""
    config: dict[str, Any] = json.loads((hf_folder.folder_of(model) / "config.json").read_bytes())
    bridge = open_bridge(model, code)
    changed, unexpressed = [], []
    if config.get("num_nextn_predict_layers"):
        config["num_nextn_predict_layers"] = trained.get("mtp_num_layers") or 0
    provider = provider_of(bridge)
    fields = fields_of(provider, *_ALSO_COMPARED)
    if rope.write_scaling(config, provider, trained):
        changed.append(f"the RoPE scaling {json.dumps(rope.scaling_of(trained))}")
        fields = {field: value for field, value in fields.items() if field not in rope.SCALING}
    for field, value in fields.items():
        if trained.get(field) in (None, value) or (field == "rope_scaling_factor" and not trained.get("rope_scaling")):
            continue
        if field == "moe_ffn_hidden_size" and not value and trained[field] == trained["ffn_hidden_size"]:  # its default
            continue
        changed.append(f"model.{field}={trained[field]}")
        keys = [theirs for theirs, ours in bridge._model_bridge.CONFIG_MAPPING if ours == field]
        known = [key for key in keys if key == "rope_theta" or hasattr(bridge.hf_pretrained.config, key)]
        if not known:
            unexpressed.append(changed[-1])
        present = [key for key in keys if key in config]
        for key in present or known[:1] or keys[:1]:
            section = config.get("rope_parameters", config) if key == "rope_theta" else config
            section[key] = trained[field]
    if 0 < config.get("max_position_embeddings", 0) < trained["seq_length"] and not config.get("rope_scaling"):
        config["max_position_embeddings"] = trained["seq_length"]
    return config, changed, unexpressed


def _add_adapter(chunks: list[Any], saved: Saved) -> Any:
    """An adapter is small, so it is read whole."""
    from megatron.bridge.peft.lora import LoRA

    settings = saved.config["peft"]
    shaping = ("target_modules", "exclude_modules", "dim", "alpha", "normalize_moe_lora", "share_expert_adapters")
    lora = LoRA(**{key: settings[key] for key in shaping if key in settings})
    chunks[:] = lora(chunks, training=False)
    stored = StoredWeights(saved, chunks[0])
    weights = {name: each for name, each in chunks[0].module.named_parameters() if lora.adapter_key_filter(name)}
    reads = [(1, functools.partial(stored.read, name, weight)) for name, weight in weights.items()]
    for weight, data in zip(weights.values(), in_threads(reads, at_once=len(reads)), strict=True):
        weight.data = data
    return lora
