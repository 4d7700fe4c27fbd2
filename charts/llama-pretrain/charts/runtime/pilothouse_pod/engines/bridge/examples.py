"""Gives Bridge a fine-tune's packed examples, SQuAD's or the user's: each once an epoch, with its loss mask."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pilothouse_pod.records import prepared

# Gives training's micro batches, for a rank, the number of replicas and their size.
Streamed = Callable[[int, int, int], Iterable[list[int]]]


class Sampler:
    """Replaces Bridge's cyclic sampler, which leaves the same last packs out of every epoch.

    Shuffled epochs follow each other without a gap, so the order is the same for any number of replicas.
    """

    def __init__(self, count: int, seed: int, consumed: int, *, rank: int, replicas: int, batch: int) -> None:
        self._count, self._seed, self._consumed = count, seed, consumed
        self._rank, self._replicas, self._batch = rank, replicas, batch

    def __iter__(self) -> Iterator[list[int]]:
        import numpy

        shuffled_epoch, order = -1, numpy.arange(0)
        for first in itertools.count(self._consumed + self._rank * self._batch, self._replicas * self._batch):
            batch = []
            for position in range(first, first + self._batch):
                epoch, place = divmod(position, self._count)
                if epoch != shuffled_epoch:
                    shuffled_epoch = epoch
                    order = numpy.random.RandomState([self._seed, epoch]).permutation(self._count)
                batch.append(int(order[place]))
            yield batch


class Packs:
    """Wraps Bridge's dataset of packs. It claims to hold at least one batch, since Bridge refuses a shorter one."""

    def __init__(self, dataset: Any, batch: int) -> None:
        self.dataset, self._batch = dataset, batch
        # The padding for context parallelism then counts as the end of its example, which nothing attends to.
        # As separate padding, Transformer Engine overlooks it in a full pack, and MTP's labels shift (until 0.8.0).
        dataset._pad_seq_to_mult = 1

    def __len__(self) -> int:
        return max(len(self.dataset), self._batch)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def collate_fn(self, packs: list[Any]) -> Any:
        """Until 0.8.0, Bridge takes the loss off any token that follows the tokenizer's eos."""
        batch = self.dataset.collate_fn(packs)
        for row, pack in zip(batch["loss_mask"], packs, strict=True):
            mask = self.dataset._build_loss_mask(pack)
            row[: len(mask)] = row.new_tensor(mask)
        return batch


def serve_evenly(config: Any, streamed: Streamed | None) -> None:
    from megatron.bridge.data import loaders, samplers

    build, training_packs = loaders.build_train_valid_test_datasets, []

    def build_packs(*arguments: Any, **keywords: Any) -> Any:
        training, validation, _ = build(*arguments, **keywords)
        if not validation:
            config.validation.eval_iters = 0
        batch = config.train.global_batch_size
        training_packs.append(Packs(training, batch))
        return training_packs[-1], Packs(validation, batch) if validation else None, None

    def sampler(packs: Packs, *, consumed_samples: int, micro_batch_size: int, **place: Any) -> Iterable[list[int]]:
        rank, replicas = place["data_parallel_rank"], place["data_parallel_size"]
        if packs is training_packs[-1] and streamed:
            return streamed(rank, replicas, micro_batch_size)
        count, seed = len(packs.dataset), config.dataset.seed
        share = {"rank": rank, "replicas": replicas, "batch": micro_batch_size}
        if packs is training_packs[-1]:
            return Sampler(count, seed, consumed_samples, **share)
        validated = config.validation.eval_iters * config.validation.eval_global_batch_size  # the same ones each time
        return itertools.cycle(
            itertools.islice(Sampler(count, seed, 0, **share), validated // (replicas * micro_batch_size))
        )

    loaders.build_train_valid_test_datasets = build_packs
    samplers.MegatronPretrainingRandomSampler = sampler


def mask_prediction_layers() -> None:
    """Bridge gives the model no loss mask, so its multi-token prediction would learn prompts and padding."""
    from megatron.bridge.training import gpt_step
    from megatron.core.models.gpt import GPTModel

    read, forward = gpt_step.get_batch, GPTModel.forward
    newest = {}

    def read_and_keep_mask(*arguments: Any, **keywords: Any) -> Any:
        batch = read(*arguments, **keywords)
        newest["loss_mask"] = batch[2]
        return batch

    gpt_step.get_batch = read_and_keep_mask
    GPTModel.forward = lambda model, *arguments, **keywords: forward(model, *arguments, **(newest | keywords))


def replace_dataset(config: Any, folder: str) -> None:
    """Points SQuAD's dataset configuration at the user's packs in `folder`. Its loader and packing settings stay."""
    dataset, specs = config.dataset, packing(config.dataset)
    record, held_out = prepared.read(Path(folder)), prepared.packs_file(folder, "validation")
    specs.packed_train_data_path = prepared.packs_file(folder, "training")
    specs.packed_metadata_path = Path(folder, prepared.PACKING)
    settings = {"dataset_root": folder, "do_test": False, "do_validation": os.path.exists(held_out)}
    if settings["do_validation"]:
        specs.packed_val_data_path = held_out
    elif record:
        config.train.eval_iters = config.validation.eval_iters = 0
    if hasattr(dataset, "hf_dataset"):  # from v0.6.0, one class serves both
        sources = ("hf_dataset", "hf_validation_dataset", "hf_output_root", "hf_validation_proportion")
        vars(dataset).update(dict.fromkeys(sources), **settings)
    else:
        from megatron.bridge.training.config import FinetuningDatasetConfig

        kept = {name: getattr(dataset, name) for name in FinetuningDatasetConfig.__dataclass_fields__}
        config.dataset = FinetuningDatasetConfig(**kept | settings)


def packing(dataset: Any) -> Any:
    """The dataset's packing settings; None for a dataset that is not packed."""
    return getattr(dataset, "offline_packing_specs", None) or getattr(dataset, "packed_sequence_specs", None)


def from_library(folder: str, length: int, padding: int) -> Any:
    from megatron.bridge.recipes.common import default_squad_config

    dataset = default_squad_config(seq_length=length, pad_seq_to_mult=padding)
    setattr(dataset, "hf_output_root" if hasattr(dataset, "hf_output_root") else "dataset_root", folder)
    return dataset


def hold_out(dataset: Any) -> None:
    """v0.5's script packs nothing for validation. Taking it from SQuAD's development set keeps the training packs."""
    # By default every core gets a worker, and together they overflow /dev/shm.
    packing(dataset).num_tokenizer_workers = 1
    if getattr(dataset, "val_proportion", True) is None:
        dataset.val_proportion, dataset.split_val_from_train, dataset.do_test = 0.9, False, False
