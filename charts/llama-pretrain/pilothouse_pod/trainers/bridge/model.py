"""A model from its Hugging Face config, through Megatron-Bridge's AutoBridge."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from pilothouse_pod.formats.exit_codes import refuse
from pilothouse_pod.trainers.hf_folder import folder_of


def open_bridge(source: str, code: str | None = None) -> Any:
    """`code` is the repository whose Python may run; with None, none does."""
    from megatron.bridge import AutoBridge

    from pilothouse_pod.trainers.bridge import mixtral

    mixtral.register()
    if code and code != source:  # transformers looks for it beside the config
        folder = tempfile.mkdtemp(prefix="pilothouse-model-")
        for path in (*folder_of(code).glob("*.py"), folder_of(source) / "config.json"):
            shutil.copyfile(path, Path(folder, path.name))
        source = folder
    try:
        return AutoBridge.from_hf_pretrained(source, trust_remote_code=code is not None)
    except ValueError as error:
        way_out = "try a newer workload.image" + ", or training.trustRemoteCode if it has code" * (code is None)
        sys.exit(refuse(f"Megatron-Bridge cannot build {source} ({' '.join(str(error).split()):.300}); {way_out}"))


def provider_of(bridge: Any) -> Any:
    """With what the bridges of v0.5.1 read from no config."""
    provider, config = bridge.to_megatron_provider(load_weights=False), bridge.hf_pretrained.config
    rope = getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) == "linear":
        provider.seq_len_interpolation_factor = rope["factor"]
    if config.model_type == "qwen3_moe":
        provider.moe_router_pre_softmax = not config.norm_topk_prob
    return provider
