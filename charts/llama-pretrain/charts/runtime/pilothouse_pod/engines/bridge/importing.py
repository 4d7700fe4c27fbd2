"""Converts a Hugging Face model to a Megatron-Bridge checkpoint, a few weights at a time.

Bridge saves a model that has no tensors, and they are then added to that checkpoint, a file at a time.
"""

import functools
import io
import itertools
import re
import sys
import types
from pathlib import Path
from typing import Any

from pilothouse_pod.checkpoints import checksums
from pilothouse_pod.checkpoints.store import newest_of_megatron
from pilothouse_pod.engines.bridge.model import model_without_weights, open_bridge, provider_of
from pilothouse_pod.engines.hf_folder import folder_of
from pilothouse_pod.engines.hf_losses import prove_source
from pilothouse_pod.engines.tensor_files import TensorFiles, in_threads, return_freed_memory
from pilothouse_pod.records.checkpoint_files import SUMS_FILE, sums_of
from pilothouse_pod.records.exit_codes import ConfigError, refuse
from pilothouse_pod.spec.model_config import IMPORTABLE_QUANTISATION

_FILES_AT_ONCE = 3


def import_weights(source: str, folder: str, code: str | None, *, fsdp: bool) -> None:
    """As AutoBridge.import_ckpt, with our provider. It refuses a missing weight, which that would save unfilled."""
    bridge = open_bridge(source, None if code is None else source)
    config = bridge.hf_pretrained.config
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if method not in (None, IMPORTABLE_QUANTISATION.get(config.architectures[0].removesuffix("ForCausalLM"))):
        sys.exit(refuse(f"{source} is quantised by {method}, which the import cannot undo; use the original weights"))
    local = folder_of(source, "*.safetensors")
    try:
        files = TensorFiles(local)
        if not files:
            sys.exit(refuse(f"{source} has no .safetensors files; load it in transformers, and save it again"))
        checkpoint = _convert(bridge, source, files, folder, fsdp)
    except EOFError as error:
        sys.exit(refuse(f"{error}; copy or download it again"))
    except ConfigError as error:
        sys.exit(refuse(str(error)))
    prove_source(local, checkpoint)
    names = [path.name for path in checkpoint.iterdir() if path.is_file()]
    (checkpoint / SUMS_FILE).write_bytes(sums_of(names, lambda name: (checkpoint / name).read_bytes()))


def _convert(bridge: Any, source: str, files: TensorFiles, folder: str, fsdp: bool) -> Path:
    import torch
    from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
    from torch.distributed.checkpoint.metadata import Metadata

    return_freed_memory()
    summed = checksums.install()
    chunks = model_without_weights(provider_of(bridge))
    model, converter = chunks[0].module, bridge._model_bridge
    tasks = converter.build_conversion_tasks(bridge.hf_pretrained, [model])
    _refuse_missing(source, tasks, model)
    load = getattr(converter, "_load_hf_weights", converter.maybe_modify_loaded_hf_weight)  # 0.8.0 has the first
    entries = {task.param_name: None for task in tasks}
    describe = model.sharded_state_dict

    def describe_the_rest(*arguments: Any, **keywords: Any) -> dict[str, Any]:
        described: dict[str, Any] = describe(*arguments, **keywords)
        entries.update({name: described.pop(name) for name in entries})
        return described

    model.sharded_state_dict = describe_the_rest
    bridge.save_megatron_model(chunks, folder)
    checkpoint = newest_of_megatron(Path(folder))
    writer = FileSystemWriter(checkpoint, per_thread_copy_ahead=0)

    def convert_and_write(number: int, groups: list[list[Any]]) -> list[tuple[Any, Any]]:
        if summed:  # which takes far less time than a zip archive's own sums, and those no reader checks
            torch.serialization.set_crc32_options(False)
        parts = []
        for group in groups:
            theirs = load(group[0].mapping.hf_param, files)
            for task in group:
                weight, like = task.mapping.hf_to_megatron(theirs, task.megatron_module), task.param_weight
                if weight.shape != like.shape:
                    shapes = f"the shape {tuple(weight.shape)}, and its config gives {tuple(like.shape)}"
                    raise ConfigError(f"in {source}, {_name_of(task)} has {shapes}; use the config of these weights")
                weight = weight.to("cpu", like.dtype)
                if fsdp:
                    parts += _parts_for_fsdp(task.param_name, weight, model.config)
                else:
                    parts += _parts_of(entries[task.param_name], weight)
        return _write_file(writer, number, parts)

    jobs = [(size, functools.partial(convert_and_write, number, groups)) for size, number, groups in _plan_files(tasks)]
    written = list(itertools.chain.from_iterable(in_threads(jobs, _FILES_AT_ONCE)))
    if fsdp:  # its format has none of Megatron's own files, and a strict load asks for these three values
        for path in (*checkpoint.glob("__0_*"), *checkpoint.glob("common.pt"), checkpoint / "metadata.json"):
            path.unlink()
        values = {"checkpoint_version": 3.0, "iteration": 0, "rng_state": None}
        written += _write_file(writer, 0, [_object_item(*each) for each in values.items()])
    _add_to_index(
        writer, Metadata({}, storage_data={}) if fsdp else FileSystemReader(checkpoint).read_metadata(), written
    )
    return checkpoint


def _refuse_missing(source: str, tasks: list[Any], model: Any) -> None:
    if not all(tasks):
        sys.exit(refuse(f"Megatron-Bridge has no name for a weight of {source}; try a newer workload.image"))
    absent = [_name_of(task) for task in tasks if task.megatron_module is None]
    if absent:
        way_out = "give the whole model"
        if model.config.mtp_num_layers:
            way_out += ", or set num_nextn_predict_layers (in Qwen3.5, mtp_num_hidden_layers) to 0"
        sys.exit(refuse(f"{source} lacks {len(absent)} of the weights in its config, such as {absent[0]}; {way_out}"))


def _name_of(task: Any) -> str:
    names = task.mapping.hf_param
    return names if isinstance(names, str) else " or ".join(names.values())


def _plan_files(tasks: list[Any]) -> list[tuple[int, int, list[list[Any]]]]:
    """Each file's size, number and tasks. Those that need the same tensor, as stacked experts do, are one group."""
    groups: dict[str, list[Any]] = {}
    for task in tasks:
        groups.setdefault(_name_of(task), []).append(task)
    sizes = [sum(task.param_weight.nbytes for task in group) for group in groups.values()]
    largest = max(sizes)
    planned: list[tuple[int, int, list[list[Any]]]] = []
    for size, group in zip(sizes, groups.values(), strict=True):
        if not planned or planned[-1][0] + size > largest:
            planned.append((0, len(planned) + 1, []))  # Bridge's own file is number 0
        before, number, earlier = planned[-1]
        planned[-1] = before + size, number, [*earlier, group]
    return planned


def _parts_of(entry: Any, weight: Any) -> list[tuple[Any, Any]]:
    """What Megatron would store of the weight: each part's description for torch's writer, and its data."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory

    parts = [(entry, weight)]
    if isinstance(entry, ShardedTensorFactory):
        built = entry.build_fn(entry.key, weight, entry.replica_id, None)
        parts = [(part, part.data) for part in nested_values([built])]
    return [
        _tensor_item(part.key, data[(None,) * part.prepend_axis_num], part.global_offset, part.global_shape)
        for part, data in parts
    ]


def _parts_for_fsdp(name: str, weight: Any, config: Any) -> list[tuple[Any, Any]]:
    import torch

    parts = {name: weight}
    swiglu = config.gated_linear_unit and config.activation_func is torch.nn.functional.silu
    if swiglu and re.search(r"\.linear_fc1\.(weight|bias)\d*$", name):
        parts = dict(zip((f"{name}_w", f"{name}_v"), weight.chunk(2), strict=True))
    return [_tensor_item(f"model.module.{key}", data, (0,) * data.ndim, data.shape) for key, data in parts.items()]


def _tensor_item(key: str, data: Any, start: tuple[int, ...], whole: tuple[int, ...]) -> tuple[Any, Any]:
    import torch
    from torch.distributed.checkpoint import metadata, planner

    chunk = metadata.ChunkStorageMetadata(torch.Size(start), data.shape)
    tensor = planner.TensorWriteData(chunk, metadata.TensorProperties(data.dtype), torch.Size(whole))
    if data.numel():  # torch's writer would copy a view, and this is the same memory as a storage of its own
        data = torch.from_numpy(data.contiguous().view(torch.uint8).numpy()).view(data.dtype)
    return planner.WriteItem(metadata.MetadataIndex(key, start), planner.WriteItemType.SHARD, tensor_data=tensor), data


def _object_item(key: str, value: object) -> tuple[Any, Any]:
    import torch
    from torch.distributed.checkpoint import metadata, planner

    data = io.BytesIO()
    torch.save(value, data)
    return planner.WriteItem(metadata.MetadataIndex(key), planner.WriteItemType.BYTE_IO), data


def _write_file(writer: Any, number: int, parts: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Returns each item, and where it went."""
    from torch.distributed.checkpoint import filesystem
    from torch.distributed.checkpoint.planner import SavePlan

    data, items = {item.index: each for item, each in parts}, {item.index: item for item, _ in parts}
    plan = SavePlan(list(items.values()), storage_data=filesystem._StoragePrefix(f"__{number}_"))
    results = writer.write_data(plan, types.SimpleNamespace(resolve_data=lambda item: data[item.index])).wait()
    return [(items[result.index], result) for result in results]


def _add_to_index(writer: Any, index: Any, written: list[tuple[Any, Any]]) -> None:
    from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
    from torch.distributed.checkpoint.planner import SavePlan
    from torch.distributed.checkpoint.storage import WriteResult

    results = [WriteResult(item, place.length, place) for item, place in index.storage_data.items()]
    _, added = create_default_global_save_plan([SavePlan([item for item, _ in written])])
    index.state_dict_metadata.update(added.state_dict_metadata)
    writer.finish(index, [results, [result for _, result in written]])
