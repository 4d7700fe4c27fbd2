"""Overrides of a NeMo recipe: `key=value`, where a value is a Python literal, plain text, or `ClassName()`."""

import ast
import re
from dataclasses import dataclass

from pilothouse_pod.records.exit_codes import ConfigError
from pilothouse_pod.spec.overrides import read_override

Settings = dict[str, object]

_RECIPES, _LIGHTNING = "nemo.collections.llm.recipes", "nemo.lightning"
_MODULES = {
    f"{_RECIPES}.precision.mixed_precision": r"bf16_\w*mixed",
    f"{_RECIPES}.tp_overlap_configs.userbuffers": r"userbuffers_\w+",
    f"{_LIGHTNING}.pytorch.callbacks.deepep": "DeepEPCallback",
    f"{_LIGHTNING}.pytorch.callbacks.flops_callback": "FLOPsMeasurementCallback",
    f"{_LIGHTNING}.pytorch.callbacks.garbage_collection": "GarbageCollectionCallback",
    f"{_LIGHTNING}.pytorch.callbacks.megatron_comm_overlap": "MegatronCommOverlapCallback",
    f"{_LIGHTNING}.pytorch.callbacks.megatron_enable_experimental_callback": "MegatronEnableExperimentalCallback",
    f"{_LIGHTNING}.pytorch.callbacks.memory_profiler": "MemoryProfileCallback",
    f"{_LIGHTNING}.pytorch.callbacks.moe_token_drop": "MegatronTokenDropCallback",
    f"{_LIGHTNING}.pytorch.callbacks.nsys": "NsysCallback",
    f"{_LIGHTNING}.pytorch.callbacks.pytorch_profiler": "PytorchProfilerCallback",
    f"{_LIGHTNING}.pytorch.optim.lr_scheduler": r"(Warmup|Cosine)\w+Scheduler",
    _LIGHTNING: "AutoResume|ModelCheckpoint|RestoreConfig",
    "nemo.collections.llm.gpt.data.fine_tuning": "FineTuningDataModule",
    "nemo.collections.llm.gpt.data.packed_sequence": "PackedSequenceSpecs",
    "nemo.collections.llm.gpt.data.pre_training": "PreTrainingDataModule",
    "nemo.collections.common.tokenizers.huggingface.auto_tokenizer": "AutoTokenizer",
    "nemo.collections.nlp.modules.common.tokenizer_utils": "get_nmt_tokenizer",
    "megatron.core.distributed": "DistributedDataParallelConfig",
    "lightning.pytorch.loggers": "TensorBoardLogger|WandbLogger",
}
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


@dataclass(frozen=True)
class NemoObject:
    """A class, factory or constant of NeMo's, in place of what the recipe has there."""

    name: str

    @property
    def module(self) -> str:
        for module, names in _MODULES.items():
            if re.fullmatch(names, self.name):
                return module
        raise ConfigError(
            f"{self.name}() is not one of the NeMo classes that an override can name; "
            "override the fields of the object that the recipe has there instead"
        )


def under(prefix: str, /, **values: object) -> Settings:
    return {f"{prefix}.{name}": value for name, value in values.items()}


def word(key: str, value: object) -> str:
    if isinstance(value, NemoObject):
        return f"{key}={value.name}()"
    if isinstance(value, str) and _value(value) == value:  # it reads back as the same text without quotes
        return f"{key}={value}"
    return f"{key}={value!r}"


def key_of(text: str) -> str:
    override = read_override(text)
    return override.key if override else text.strip("+ ")


def parse(text: str) -> tuple[str, object]:
    override = read_override(text)
    if not override or override.deletes or not re.fullmatch(r"[A-Za-z_]\w*(\.\w+|\[\d+\])*", override.key):
        raise ConfigError(f"{text!r} is not an override; write key=value, such as optim.config.lr=1e-4")
    return override.key, _value(override.text)


def _value(text: str) -> object:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if re.fullmatch(r"\w+\(\)", text):
        return NemoObject(text[:-2])
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if re.fullmatch(r"\[[^\[\]]*\]", text):  # names without quotes, as in [linear_qkv,linear_proj]
            return [_value(item.strip()) for item in text[1:-1].split(",")]
        return text
