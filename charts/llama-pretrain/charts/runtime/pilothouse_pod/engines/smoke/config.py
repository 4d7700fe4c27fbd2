"""Megatron-Bridge-style `key=value` overrides, parsed and checked without importing torch."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pilothouse_pod.records.exit_codes import ConfigError
from pilothouse_pod.spec.laws import TINY_RATE
from pilothouse_pod.spec.overrides import read_override
from pilothouse_pod.spec.run import Span


@dataclass(frozen=True)
class _Kind:
    rule: str
    convert: Callable[[str], Any]
    accepts: Callable[[Any], bool] = lambda _: True


def _choice(*names: str) -> _Kind:
    return _Kind(f"one of {', '.join(names)}", str, lambda value: value in names)


_COUNT = _Kind("a whole number of 1 or more", int, lambda value: value >= 1)
_WHOLE = _Kind("a whole number of 0 or more", int, lambda value: value >= 0)
_KEEP = _Kind("a whole number of 1 or more, or -1 to keep all", int, lambda value: value >= 1 or value == -1)
_AMOUNT = _Kind("a number of 0 or more", float, lambda value: 0 <= value < math.inf)
_POSITIVE = _Kind("a number above 0", float, lambda value: 0 < value < math.inf)
_FLAG = _Kind("true or false", lambda text: bool(("false", "true").index(text.lower())))
_SPANS = _Kind(
    "steps such as 5-9,12",
    lambda text: tuple(Span(int(part.partition("-")[0]), int(part.rpartition("-")[2])) for part in text.split(",")),
)
_PATH = _Kind("a path", str, bool)


def _key(name: str, kind: _Kind, default: object = None) -> Any:
    return field(default=default, metadata={"key": name, "kind": kind})


@dataclass(frozen=True, kw_only=True)
class Config:
    layers: int = _key("model.num_layers", _COUNT, 4)
    hidden: int = _key("model.hidden_size", _COUNT, 64)
    ffn: int = _key("model.ffn_hidden_size", _COUNT, 128)
    heads: int = _key("model.num_attention_heads", _COUNT, 8)
    groups: int = _key("model.num_query_groups", _COUNT, 4)
    vocab: int = _key("model.vocab_size", _COUNT, 256)
    kv_channels: int | None = _key("model.kv_channels", _COUNT)
    hf_config: str | None = _key("model.hf_config", _PATH)  # a config.json, for all of the model but its shape
    seq_length: int = _key("model.seq_length", _COUNT, 32)
    tp: int = _key("model.tensor_model_parallel_size", _COUNT, 1)
    pp: int = _key("model.pipeline_model_parallel_size", _COUNT, 1)
    train_iters: int = _key("train.train_iters", _COUNT, 20)
    global_batch: int = _key("train.global_batch_size", _COUNT, 16)
    micro_batch: int = _key("train.micro_batch_size", _COUNT, 2)
    exit_signal_handler: bool = _key("train.exit_signal_handler", _FLAG, False)
    exit_interval: int | None = _key("train.exit_interval", _COUNT)
    task: str = _key("train.task", _choice("pretrain", "sft", "lora"), "pretrain")
    step_delay_s: float = _key("train.step_delay_s", _AMOUNT, 0.0)
    skip_steps: tuple[Span, ...] = _key("train.skip_steps", _SPANS, ())
    eval_interval: int = _key("validation.eval_interval", _WHOLE, 0)
    eval_iters: int = _key("validation.eval_iters", _WHOLE, 0)
    prove_nvlink: bool = _key("dist.prove_nvlink", _FLAG, False)
    prove_network: str | None = _key("dist.prove_network", _Kind("a network plugin's name", str, bool))
    precision: str = _key("mixed_precision", _choice("fp32", "bf16"), "fp32")
    lr: float = _key("optimizer.lr", _AMOUNT, TINY_RATE)
    min_lr: float = _key("optimizer.min_lr", _AMOUNT, 0.0)
    warmup_iters: int = _key("scheduler.lr_warmup_iters", _WHOLE, 2)
    begin_iter: int = _key("scheduler.lr_begin_iter", _Kind("a whole number", int), 0)
    decay_iters: int | None = _key("scheduler.lr_decay_iters", _COUNT)
    decay_style: str = _key("scheduler.lr_decay_style", _choice("cosine", "linear", "WSD"), "cosine")
    wsd_decay_iters: int | None = _key("scheduler.lr_wsd_decay_iters", _COUNT)
    seed: int = _key("rng.seed", _WHOLE, 1234)
    save: str | None = _key("checkpoint.save", _PATH)
    load: str | None = _key("checkpoint.load", _PATH)
    save_interval: int | None = _key("checkpoint.save_interval", _COUNT)
    most_recent_k: int = _key("checkpoint.most_recent_k", _KEEP, -1)
    async_save: bool = _key("checkpoint.async_save", _FLAG, False)
    pretrained: str | None = _key("checkpoint.pretrained_checkpoint", _PATH)
    save_delay_s: float = _key("checkpoint.save_delay_s", _AMOUNT, 0.0)
    dataset_root: str | None = _key("dataset.root", _PATH)
    packs: str | None = _key("dataset.packs", _PATH)
    blend: str | None = _key(
        "dataset.blend", _Kind("a JSON list", str, lambda text: isinstance(json.loads(text), list))
    )
    timeout_minutes: float = _key("dist.distributed_timeout_minutes", _POSITIVE, 10.0)
    note: str | None = _key("logger.note", _Kind("text", str))

    def __post_init__(self) -> None:
        multiples = [
            ("heads", "groups"),
            ("groups", "tp"),
            ("ffn", "tp"),
            ("layers", "pp"),
            ("global_batch", "micro_batch"),
        ]
        if not self.kv_channels:
            multiples.insert(0, ("hidden", "heads"))
        for whole, part in multiples:
            if getattr(self, whole) % getattr(self, part):
                raise ConfigError(f"{self._word(whole)} must be a multiple of {self._word(part)}; change either")
        if self.head_size % 2:
            raise ConfigError(f"{self._word('hidden')} gives heads an odd size, and RoPE rotates pairs; change it")
        for name in ("vocab", "seq_length"):
            if getattr(self, name) < 16:
                raise ConfigError(f"{self._word(name)} is too small for the generated data; use 16 or more")
        if self.min_lr > self.lr:
            raise ConfigError(f"{self._word('min_lr')} must not exceed {self._word('lr')}; lower it")
        if self.task != "pretrain" and not (self.pretrained and (self.dataset_root or self.packs)):
            raise ConfigError(f"{self._word('task')} needs checkpoint.pretrained_checkpoint and dataset.root; set both")
        if self.task == "pretrain" and self.dataset_root:
            raise ConfigError(f"{self._word('dataset_root')} is only read by sft and lora; set train.task or unset it")

    def _word(self, name: str) -> str:
        return f"{_KEY_OF[name]}={getattr(self, name)}"

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden // self.heads

    @functools.cached_property
    def described(self) -> dict[str, Any]:
        return dict(json.loads(Path(self.hf_config).read_bytes())) if self.hf_config else {}

    @property
    def tied(self) -> bool:
        return bool(self.described.get("tie_word_embeddings"))

    @property
    def epsilon(self) -> float:
        return float(self.described.get("rms_norm_eps", 1e-6 if self.hf_config else 1e-5))

    @property
    def shape(self) -> dict[str, int]:
        return {_KEY_OF[name]: getattr(self, name) for name in ("layers", "hidden", "ffn", "heads", "groups", "vocab")}

    def data_parallel_size(self, world_size: int) -> int:
        dp, left_over = divmod(world_size, self.tp * self.pp)
        if left_over:
            raise ConfigError(f"{self._word('tp')} x {self._word('pp')} must divide {world_size} ranks; change them")
        if self.global_batch % (dp * self.micro_batch):
            raise ConfigError(
                f"{self._word('global_batch')} does not split into {dp} data-parallel replicas of "
                f"{self._word('micro_batch')}; use a multiple of {dp * self.micro_batch}"
            )
        return dp


_FIELDS = {item.metadata["key"]: item for item in fields(Config)}
_KEY_OF = {item.name: key for key, item in _FIELDS.items()}
KEYS: frozenset[str] = frozenset(_FIELDS)


def _value(key: str, text: str) -> object:
    if text == "null" and _FIELDS[key].default is None:
        return None
    kind: _Kind = _FIELDS[key].metadata["kind"]
    try:
        value = kind.convert(text)
        if text != "null" and kind.accepts(value):
            return value
    except ValueError:
        pass
    raise ConfigError(f"{key}={text!r} is not allowed; use {kind.rule}")


def parse(argv: Sequence[str]) -> Config:
    texts = {}
    for word in argv:
        override = read_override(word)
        if not override or override.deletes:
            raise ConfigError(f"{word!r} is not an override; write key=value")
        key = override.key
        if key not in KEYS:
            raise ConfigError(f"{key!r} is not a key of the smoke trainer; use one of {', '.join(sorted(KEYS))}")
        texts[key] = override.text
    values: dict[str, Any] = {_FIELDS[key].name: _value(key, text) for key, text in texts.items()}
    return Config(**values)
