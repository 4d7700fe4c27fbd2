"""Calls NeMo's exporters, and works around what NeMo 2.5 gets wrong with a checkpoint from training."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from nemo.collections.llm.peft import merge_lora
from nemo.export.utils.model_loader import TarFileSystemReader
from nemo.lightning import RestoreConfig, _strategy_lib, io
from nemo.lightning.io.api import load_connector_from_trainer_ckpt, load_context

from pilothouse_pod.records.exit_codes import ConfigError

_DENSE_DOWN = "decoder.layers.*.mlp.linear_fc2.weight"
# A checkpoint records how it trained. NeMo resets the layout for one process, but not these, which that layout forbids.
_UNTUNED = {
    **dict.fromkeys(("tp_comm_overlap", "defer_embedding_wgrad_compute", "overlap_p2p_comm", "fp8_param"), False),
    **dict.fromkeys(("enable_cuda_graph", "cpu_offloading", "moe_enable_deepep"), False),
    "fp8": None,
    "moe_token_dispatcher_type": "alltoall",
}


def convert(checkpoint: Path, target: str, output: Path) -> None:
    """`export_ckpt` would load the whole model once more to see if it is quantised, and skip a folder that exists."""
    exporter = load_connector_from_trainer_ckpt(checkpoint, target)
    kind, methods = type(exporter), {}
    if hasattr(kind, "ckpt_load"):
        methods["ckpt_load"] = _with_whole_config(kind.ckpt_load)
    if kind.__name__ == "HFMixtralExporter":  # it builds an fp32 model, and then asserts that the weights are fp32
        dtype = load_context(checkpoint, subpath="model.config").params_dtype
        methods["init"] = lambda self, init=kind.init: init(self).to(dtype)
    with _untuned(), _without_optimizer(), _requiring_every_weight():
        type(kind.__name__, (kind,), methods)(checkpoint).apply(output)


def merge(checkpoint: Path, base: str, output: Path) -> None:
    restore = RestoreConfig(path=base, load_model_state=True, load_optim_state=False)
    with _untuned(), mock.patch("nemo.collections.llm.peft.api.RestoreConfig", return_value=restore):
        merge_lora(str(checkpoint), str(output))


def inherit(base: Path, output: Path) -> dict[str, Any]:
    """What the exporters lose of the imported model: its context length, and the tokens that end an answer."""
    config = load_context(base, subpath="model.config")
    trained = json.loads((output / "config.json").read_text())["max_position_embeddings"]
    fields = {"max_position_embeddings": max(trained, config.seq_length, getattr(config, "max_position_embeddings", 0))}
    if generation := config.generation_config:
        generation.to_json_file(output / "generation_config.json")
        ids = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        fields |= {name: value for name, value in ids.items() if value is not None}
    return fields


def _with_whole_config(load: Any) -> Any:
    """Llama 4's exporter reads model.yaml, which lacks what the config derives, such as the size of a head."""
    return lambda self, path: (load(self, path)[0], load_context(path, subpath="model.config"))


@contextmanager
def _requiring_every_weight() -> Iterator[None]:
    """NeMo ignores a name that matches nothing, and then saves uninitialised memory for that weight."""
    transform = io.apply_transforms

    def transform_all(source: Any, target: Any, mapping: dict[str, str], **rest: Any) -> Any:
        if _DENSE_DOWN in mapping and target.config.model_type == "llama4_text":  # it has Llama 3's name there
            mapping = mapping | {_DENSE_DOWN: "model.layers.*.feed_forward.down_proj.weight"}
        empty = {name: weight.data_ptr() for name, weight in target.named_parameters() if weight.requires_grad}
        target = transform(source, target, mapping=mapping, **rest)
        unfilled = [name for name, weight in target.named_parameters() if weight.data_ptr() == empty.get(name)]
        if unfilled:
            raise ConfigError(
                f"NeMo's exporter fills nothing into {', '.join(unfilled[:3])}, so it cannot export this model"
            )
        return target

    with mock.patch.object(io, "apply_transforms", transform_all):
        yield


@contextmanager
def _untuned() -> Iterator[None]:
    place = _strategy_lib.set_model_parallel_attributes

    def place_untuned(model: Any, parallelism: Any) -> Any:
        for name, value in _UNTUNED.items():
            setattr(model.config, name, value)
            setattr(model.config.__io__, name, value)  # a merged checkpoint records this copy
        return place(model, parallelism)

    with mock.patch.object(_strategy_lib, "set_model_parallel_attributes", place_untuned):
        yield


@contextmanager
def _without_optimizer() -> Iterator[None]:
    """Llama 4's exporter reads every tensor into memory, and Adam's state is six times the size of the weights."""
    read = TarFileSystemReader.read_metadata

    def read_weights(*arguments: Any, **options: Any) -> Any:
        metadata = read(*arguments, **options)
        stored = metadata.state_dict_metadata
        metadata.state_dict_metadata = {key: value for key, value in stored.items() if "optimizer." not in key}
        return metadata

    with mock.patch.object(TarFileSystemReader, "read_metadata", read_weights):
        yield
