"""RoPE between its three forms: training.rope, the fields of Megatron's model, and a Hugging Face config."""

from collections.abc import Mapping
from typing import Any

from pilothouse_pod.spec.model_config import has_own_yarn
from pilothouse_pod.spec.run import Run

# A config's keys for YaRN, and Megatron's fields for them. Those of plain attention begin with yarn_.
_YARN = {"factor": "rotary_scaling_factor"}
_YARN |= {key: key for key in ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale")}
_YARN |= {"mscale_all_dim": "mscale_all_dim", "truncate": "correction_range_round_to_int"}
SCALING = (
    *("position_embedding_type", "rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor"),
    *(prefix + name for name in _YARN.values() for prefix in ("", "yarn_")),
)
FIELDS = ("rotary_base", *SCALING)
_OF_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def scaling_settings(run: Run) -> dict[str, object]:
    """For training.rope.yarnFactor. A model that has YaRN keeps its other parameters."""
    factor, model = run.rope.yarn_factor, run.model
    if not (factor and model):
        return {}
    scales, prefix = factor > 1, "" if model.kv_lora_rank else "yarn_"
    fields: dict[str, object] = {f"{prefix}rotary_scaling_factor": float(factor) if scales or not prefix else None}
    if scales:
        fields[f"{prefix}original_max_position_embeddings"] = run.rope.original_length
    if prefix:
        fields |= {"position_embedding_type": "yarn" if scales else "rope"}
        fields |= {"rope_scaling": False, "seq_len_interpolation_factor": None}
    if prefix and scales:
        fields["apply_rope_fusion"] = False  # which drops YaRN's scale in packed examples
    if prefix and scales and not has_own_yarn(model):
        fields |= {"yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0, "yarn_correction_range_round_to_int": True}
    return {f"model.{name}": value for name, value in fields.items()}


def asked_for(run: Run) -> list[str]:
    """The keys in which the weights may differ from the model. A phase has its parent's RoPE unless it names one."""
    if run.phase.parent:
        return [f"model.{name}" for name in FIELDS]
    names = [*(["rotary_base"] if run.rope.base else []), *(SCALING if run.rope.yarn_factor else ())]
    return [f"model.{name}" for name in names]


def scaling_of(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """As a config's rope_scaling. None if that cannot say it."""
    kind, is_latent = fields.get("position_embedding_type"), fields.get("multi_latent_attention")
    if kind not in ("rope", "yarn") or not isinstance(fields.get("rotary_base"), int | float):
        return None
    found = []
    yarn = {key: fields.get(name if is_latent else f"yarn_{name}") for key, name in _YARN.items()}
    if (is_latent or kind == "yarn") and yarn["factor"] not in (None, 1):
        found.append({"rope_type": "yarn"} | {key: value for key, value in yarn.items() if value is not None})
    if fields.get("rope_scaling"):
        found.append({"rope_type": "llama3", "factor": fields["rope_scaling_factor"], **_OF_LLAMA3})
    if fields.get("seq_len_interpolation_factor"):
        found.append({"rope_type": "linear", "factor": fields["seq_len_interpolation_factor"]})
    return None if len(found) > 1 else next(iter(found), {"rope_type": "default"})


def differs(model: Any, saved: Mapping[str, Any]) -> bool:
    """`saved` is the model in a checkpoint's run_config.yaml."""
    ours = vars(model)
    theirs = {**ours, **saved}
    bases = [list(each) if isinstance(each, tuple) else each for each in (ours["rotary_base"], theirs["rotary_base"])]
    return bool(bases[0] != bases[1]) or scaling_of(ours) != scaling_of(theirs)


def write_scaling(config: dict[str, Any], model: Any, trained: Mapping[str, Any]) -> bool:
    """Gives `config`, from which `model` was built, the scaling that was trained. False if that changes nothing."""
    scaling = scaling_of({**vars(model), **trained})
    if not scaling or scaling == scaling_of(vars(model)):
        return False
    key = "rope_parameters" if config.get("rope_parameters") and not config.get("rope_scaling") else "rope_scaling"
    kept = {name: each for name, each in (config.get(key) or {}).items() if name.startswith(("rope_theta", "partial"))}
    if key == "rope_scaling":
        config.pop("rope_parameters", None)
        config["rope_theta"] = model.rotary_base
        kept.pop("rope_theta", None)
    config[key] = kept | scaling
    if scaling["rope_type"] == "yarn":
        config["max_position_embeddings"] = int(scaling["factor"] * scaling["original_max_position_embeddings"])
    return True
