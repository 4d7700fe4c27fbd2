"""Converts a Megatron-Bridge checkpoint to a Hugging Face model or a PEFT adapter, in one process.

AutoBridge's own export_ckpt and export_adapter_ckpt need the source's weights, which pre-training does not have and a
fine-tune would download again. These are their steps, from the checkpoints alone.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from pilothouse_pod.checkpoints.store import newest_of_megatron
from pilothouse_pod.engines import hf_folder
from pilothouse_pod.engines.bridge.model import open_bridge, provider_of
from pilothouse_pod.engines.bridge.saved import HOLDS_GRADIENTS, fields_of, saved_in
from pilothouse_pod.records.exit_codes import refuse
from pilothouse_pod.records.log_lines import say


def export(checkpoint: Path, folder: Path, *, model: str, base: str, name: str, merge: bool, code: str | None) -> None:
    """`model` has the config. For an adapter, `base` holds the imported weights, and `name` says whose they are."""
    from megatron.bridge.training.model_load_save import build_and_load_model, temporary_distributed_context

    saved = saved_in(str(checkpoint))
    if not saved:
        sys.exit(refuse(f"{checkpoint} has no run_config.yaml, so Megatron-Bridge did not write it"))
    adapter = saved.config.get("peft")
    config = _as_trained(model, saved.config["model"], code)
    base_saved = saved_in(base) if adapter else None
    for each in (saved, base_saved):
        if each and each.holds_gradients:
            way_out = "raise training.steps by 1 and deploy its run again, which takes the true ones from the optimizer"
            sys.exit(refuse(f"{each.path} {HOLDS_GRADIENTS}; {way_out}"))
    with tempfile.TemporaryDirectory() as config_folder, temporary_distributed_context("gloo"):
        hf_folder.write_json(Path(config_folder, "config.json"), config)
        opened = open_bridge(config_folder, code)
        bridge = type(opened).from_hf_config(opened.hf_pretrained.config)
        bridge.trust_remote_code = code is not None
        # Not the model that the checkpoint records: one process cannot follow its pipeline, graphs or precision.
        provider = provider_of(opened)
        provider.perform_initialization = False
        chunks = build_and_load_model(
            str(newest_of_megatron(Path(base)) if adapter else checkpoint), provider, use_cpu_init=True
        )
        if saved.interleaved:
            _deinterleave_experts(chunks, saved.interleaved, saved.get("model.expert_tensor_parallel_size") or 1)
        lora = _add_adapter(chunks, adapter, checkpoint) if adapter else None
        if lora and not merge:
            bridge.save_hf_adapter(chunks, folder, lora, base_model_name_or_path=name, show_progress=False)
        else:
            weights = bridge.export_hf_weights(chunks, cpu=True, show_progress=False)
            hf_folder.write_model(folder, config, ((each[0], each[1]) for each in weights))


def _deinterleave_experts(chunks: list[Any], block: int, ranks: int) -> None:
    """Each of the ranks held blocks of gate and up rows in turn, and saved its first half as gate rows."""
    say("the experts' rows were saved interleaved, and are put back in order")
    for chunk in chunks:
        for name, weight in chunk.named_parameters():
            if ".experts." in name and ".linear_fc1." in name:
                as_held = weight.data.unflatten(0, (2, ranks, -1)).transpose(0, 1).flatten(0, 2)
                weight.data.copy_(as_held.unflatten(0, (-1, 2, block)).transpose(0, 1).flatten(0, 2).clone())


def _as_trained(model: str, trained: dict[str, Any], code: str | None) -> dict[str, Any]:
    """The model's config.json, with what overrides changed in the model."""
    config: dict[str, Any] = json.loads((hf_folder.folder_of(model) / "config.json").read_bytes())
    bridge = open_bridge(model, code)
    fields = fields_of(provider_of(bridge), "vocab_size", "moe_ffn_hidden_size")
    if config.get("num_nextn_predict_layers"):
        config["num_nextn_predict_layers"] = trained.get("mtp_num_layers") or 0
    for field, value in fields.items():
        if trained.get(field) in (None, value) or (field == "rope_scaling_factor" and not trained.get("rope_scaling")):
            continue
        keys = [theirs for theirs, ours in bridge._model_bridge.CONFIG_MAPPING if ours == field]
        if not keys:
            say(f"warning: the run had model.{field}={trained[field]}, which config.json does not say; edit it")
        present = [key for key in keys if key in config]
        for key in present or keys[:1]:
            section = config.get("rope_parameters", config) if key == "rope_theta" else config
            section[key] = trained[field]
    if 0 < config.get("max_position_embeddings", 0) < trained["seq_length"] and not config.get("rope_scaling"):
        config["max_position_embeddings"] = trained["seq_length"]
    return config


def _add_adapter(chunks: list[Any], settings: dict[str, Any], checkpoint: Path) -> Any:
    from megatron.bridge.peft.lora import LoRA
    from megatron.bridge.training.checkpointing import apply_peft_adapter_filter_to_state_dict
    from megatron.core import dist_checkpointing

    shaping = ("target_modules", "exclude_modules", "dim", "alpha", "normalize_moe_lora", "share_expert_adapters")
    lora = LoRA(**{key: settings[key] for key in shaping if key in settings})
    chunks[:] = lora(chunks, training=False)
    (model,) = chunks
    wanted = apply_peft_adapter_filter_to_state_dict({"model": model.sharded_state_dict()}, lora)
    model.load_state_dict(dist_checkpointing.load(wanted, str(checkpoint))["model"], strict=False)
    return lora
