"""How a fine-tune's packed examples reach the model: each once an epoch, with the mask that it was given."""

import itertools
from collections.abc import Iterator
from typing import Any


class Sampler:
    """In place of Bridge's cyclic one, which leaves the same last packs out of every epoch.

    Shuffled epochs follow each other without a gap, so the order is the same for any number of replicas.
    """

    def __init__(self, count: int, seed: int, consumed: int, *, rank: int, replicas: int, batch: int) -> None:
        self._count, self._seed, self._consumed = count, seed, consumed
        self._rank, self._replicas, self._batch = rank, replicas, batch

    def __iter__(self) -> Iterator[list[int]]:
        import numpy

        shuffled, order = -1, numpy.arange(0)
        for first in itertools.count(self._consumed + self._rank * self._batch, self._replicas * self._batch):
            batch = []
            for position in range(first, first + self._batch):
                epoch, place = divmod(position, self._count)
                if epoch != shuffled:
                    shuffled, order = epoch, numpy.random.RandomState([self._seed, epoch]).permutation(self._count)
                batch.append(int(order[place]))
            yield batch


class Packs:
    """Bridge's dataset of packs. It may be shorter than a batch, which Bridge would refuse."""

    def __init__(self, dataset: Any, batch: int) -> None:
        self.dataset, self._batch = dataset, batch
        # The padding for context parallelism then counts as the end of its example, which nothing attends to.
        # Told apart from it, Transformer Engine overlooks it in a full pack, and MTP's labels shift (until 0.8.0).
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


def serve_evenly(config: Any) -> None:
    from megatron.bridge.data import loaders, samplers

    build = loaders.build_train_valid_test_datasets

    def build_packs(*given: Any, **named: Any) -> Any:
        training, validation, _ = build(*given, **named)
        if not validation:
            config.validation.eval_iters = 0
        batch = config.train.global_batch_size
        return Packs(training, batch), Packs(validation, batch) if validation else None, None

    def sampler(packs: Packs, *, consumed_samples: int, micro_batch_size: int, **place: Any) -> Sampler:
        rank, replicas = place["data_parallel_rank"], place["data_parallel_size"]
        count, seed = len(packs.dataset), config.dataset.seed
        return Sampler(count, seed, consumed_samples, rank=rank, replicas=replicas, batch=micro_batch_size)

    loaders.build_train_valid_test_datasets = build_packs
    samplers.MegatronPretrainingRandomSampler = sampler


def mask_prediction_layers() -> None:
    """Bridge gives the model no loss mask, so its multi-token prediction would learn prompts and padding."""
    from megatron.bridge.training import gpt_step
    from megatron.core.models.gpt import GPTModel

    read, forward = gpt_step.get_batch, GPTModel.forward
    newest = {}

    def read_and_note(*given: Any, **named: Any) -> Any:
        batch = read(*given, **named)
        newest["loss_mask"] = batch[2]
        return batch

    gpt_step.get_batch = read_and_note
    GPTModel.forward = lambda model, *given, **named: forward(model, *given, **newest | named)
