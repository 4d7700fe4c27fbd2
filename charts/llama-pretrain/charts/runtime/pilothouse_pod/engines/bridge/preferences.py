"""Gives Megatron-Bridge's DPO the prepared pairs, each with the reference model's log-probabilities.

Bridge wants those from a script that is run beforehand, and is not in its wheel. Here the trainer computes them before
its first step, in the same layout and batches as it then trains in, and keeps them in every checkpoint.
"""

import contextlib
import functools
import io
import itertools
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy
import pyarrow.parquet
import torch
from megatron.bridge.data import loaders
from megatron.bridge.data.datasets.preference import preference_collate_fn
from megatron.bridge.training import checkpointing, dpo_step
from megatron.bridge.training.dpo import sequence_logprob_sums

from pilothouse_pod.engines.bridge import saving, scoring
from pilothouse_pod.engines.bridge.examples import Sampler, Streamed
from pilothouse_pod.engines.bridge.rank_zero import from_rank_0, say, warn
from pilothouse_pod.engines.bridge.saved import Saved
from pilothouse_pod.records import prepared
from pilothouse_pod.records.exit_codes import refuse
from pilothouse_pod.records.log_lines import SCORING_PAIRS

REFERENCE_FILE = "dpo-reference.npz"
FILLER = -1  # stands for a pair that fills up a batch, and counts for nothing
_TELL_EVERY_S = 10

Batch = dict[str, Any]


def serve_pairs(
    pretraining: ModuleType,
    config: Any,
    folder: str,
    streamed: Streamed | None,
    resumed: Saved | None,
    weights: Saved | None,
    validated: int,
) -> None:
    """Call it once the configuration is final. `streamed` gives training's order, if the run reads a stream."""
    data, set_up = _Data(config, folder, streamed, validated), pretraining.setup

    def set_up_and_score(*arguments: Any, **keywords: Any) -> Any:
        made = set_up(*arguments, **keywords)
        data.score_reference(made.model, made.pg_collection, resumed, weights)
        return made

    vars(pretraining)["setup"], loaders.build_dpo_data_loaders = set_up_and_score, data.build_loaders
    saving.when_finishing(data.save)


class _Pairs(torch.utils.data.Dataset[Batch]):
    """The pairs to train on, and after them those that are held out. An item is a batch, by its pairs' numbers."""

    def __init__(self, made: prepared.Prepared, multiple: int) -> None:
        self._made, self._multiple = made, multiple
        self.training, self.held_out = made.packs("training"), made.packs("validation")

    @functools.cached_property
    def _groups(self) -> tuple[list[tuple[Any, int]], Any]:
        """Each row group's file and number, and the number of its first pair."""
        paths = [prepared.packs_file(self._made.folder, part.name) for part in self._made.parts if part.packs]
        groups = [(file, n) for file in map(pyarrow.parquet.ParquetFile, paths) for n in range(file.num_row_groups)]
        return groups, numpy.cumsum([0, *(file.metadata.row_group(n).num_rows for file, n in groups)])

    def __getitem__(self, numbers: Sequence[int]) -> Batch:
        batch: Batch = preference_collate_fn(list(map(self._pair, numbers)), 0, self._multiple, False)
        return batch

    def _pair(self, number: int) -> Batch:
        groups, firsts = self._groups
        place = int(numpy.searchsorted(firsts, max(number, 0), "right")) - 1
        file, group = groups[place]
        (row,) = file.read_row_group(group, use_threads=False).slice(max(number, 0) - firsts[place], 1).to_pylist()
        pair, edges = {"pair_id": number, "loss_multiplier": number != FILLER}, [*row["seq_start_id"], None]
        sides: Batch = {}
        for side, (start, end) in zip(("chosen", "rejected"), itertools.pairwise(edges), strict=True):
            sides[f"{side}_input_ids"] = row["input_ids"][start:end]
            sides[f"{side}_loss_mask"] = [False, *row["loss_mask"][start:end][:-1]]  # ours goes with the labels
        return pair | sides


class _Data:
    def __init__(self, config: Any, folder: str, streamed: Streamed | None, validated: int) -> None:
        made = prepared.read(Path(folder))
        assert made, "the pod has checked it"
        self._config, self._streamed, self._name = config, streamed, Path(folder).name
        self._pairs = _Pairs(made, config.dataset.pad_seq_length_to_mult)
        first = self._pairs.training
        self._validated = range(first, first + min(self._pairs.held_out, validated))
        # Of chosen and rejected. A pair that was not scored would end the run. The last row is the filler's.
        self._reference = numpy.full((self._pairs.training + self._pairs.held_out + 1, 2), numpy.nan, numpy.float32)
        self._reference[FILLER] = 0
        self._weights = ""  # the reference's checkpoint

    def build_loaders(self, config: Any, progress: Any, _provider: Any, group: Any) -> tuple[Any, Any, None]:
        """Bridge's own refuse less than a batch, drop the end of each epoch, and validate on other pairs each time."""
        self._progress, self._rank, self._replicas = progress, group.rank(), group.size()
        batches = list(self._shares(self._validated, config.validation.eval_global_batch_size // 2))
        config.validation.eval_iters = len(batches)
        progress.do_train, progress.do_valid, progress.do_test = True, bool(batches), False
        training = self._with_reference(self._order(self._rank, self._replicas))
        return training, self._with_reference(itertools.cycle(batches)) if batches else None, None

    def _order(self, rank: int, replicas: int) -> Iterable[list[int]]:
        """A replica's pairs in each step from here on."""
        size = self._config.train.global_batch_size // 2 // replicas
        if self._streamed:
            return self._streamed(rank, replicas, size)
        read = self._progress.consumed_train_samples // 2
        return Sampler(self._pairs.training, self._config.rng.seed, read, rank=rank, replicas=replicas, batch=size)

    def _shares(self, numbers: Sequence[int], size: int) -> Iterator[list[int]]:
        """This replica's part of each batch of `size` pairs."""
        count = size // self._replicas
        for first in range(self._rank * count, -(-len(numbers) // size) * size, size):
            share = list(numbers[first : first + count])
            yield share + [FILLER] * (count - len(share))

    def _read(self, batches: Iterable[list[int]]) -> Iterable[Batch]:
        workers = min(self._config.dataset.num_workers, 1)
        # Without a generator of its own it would draw from the run's random numbers.
        return torch.utils.data.DataLoader(
            self._pairs, sampler=batches, batch_size=None, num_workers=workers, generator=torch.Generator()
        )

    def _with_reference(self, batches: Iterable[list[int]]) -> Iterator[Batch]:
        for batch in self._read(batches):
            sums = torch.from_numpy(self._reference[batch["pair_id"][::2].numpy()]).flatten()
            yield batch | {"ref_logprob_sum": sums, "ref_num_tokens": batch["loss_mask"].sum(1)}

    def score_reference(self, model: list[Any], groups: Any, resumed: Saved | None, weights: Saved | None) -> None:
        """After the load, and before a batch is read. It scores only what the run will read."""
        has_trained = bool(resumed and resumed.config.get("dpo") and self._progress.step)
        start = weights if has_trained else resumed or weights
        self._weights = str(start.path) if start else ""
        if resumed and has_trained:
            self._weights, self._reference = from_rank_0(lambda: self._load(resumed.path / REFERENCE_FILE))
        numbers = from_rank_0(self._unscored)
        if not numbers:
            return
        with self._starting_weights(model) if has_trained or self._config.peft else contextlib.nullcontext():
            found = self._score(model, groups, numbers)
        self._reference[numbers] = found[numbers]
        say(f"[pilothouse] the reference model has scored {len(numbers):,} pairs")

    def _unscored(self) -> list[int]:
        """In the order in which they come."""
        missing = numpy.isnan(self._reference[:, 0])
        left, numbers = int(missing[: self._pairs.training].sum()), list[int]()
        for batch in itertools.islice(self._order(0, 1), max(self._config.train.train_iters - self._progress.step, 0)):
            if len(numbers) == left:
                break
            new = [number for number in dict.fromkeys(batch) if missing[number]]
            missing[new] = False
            numbers += new
        return numbers + [number for number in self._validated if missing[number]]

    def _score(self, model: list[Any], groups: Any, numbers: list[int]) -> Any:
        config, size = self._config, self._config.train.global_batch_size // 2
        found = torch.zeros(self._reference.shape, device=torch.cuda.current_device())
        rows, told_at = config.train.micro_batch_size, 0.0

        def forward(batches: Iterator[Batch], chunk: Any) -> tuple[Any, Any]:
            batch = dpo_step.get_dpo_batch(batches, config.dataset.pad_seq_length_to_mult)

            def keep_sums(losses: Any) -> tuple[Any, dict[str, Any]]:
                found[batch["pair_id"][::2]] = sequence_logprob_sums(losses, batch["loss_mask"])[0].view(-1, 2)
                return found.new_zeros(()), {}

            inputs = {"input_ids": batch["tokens"], "position_ids": batch["position_ids"], "labels": batch["labels"]}
            return chunk(**inputs, attention_mask=None), keep_sums

        for n, batch in enumerate(self._read(list(self._shares(numbers, size)))):
            torch.distributed.barrier()  # so that rank 0 speaks for the slowest
            if time.monotonic() > told_at + _TELL_EVERY_S:
                told_at = time.monotonic()
                say(f"{SCORING_PAIRS}{n * size:,} of {len(numbers):,}")
            tensors = {key: value for key, value in batch.items() if value is not None}
            tensors |= dict.fromkeys(("ref_logprob_sum", "ref_num_tokens"), batch["pair_id"])  # which Bridge asks for
            starts = range(0, len(batch["pair_id"]), rows)
            parts = [{key: value[start : start + rows] for key, value in tensors.items()} for start in starts]
            scoring.run_forward(config, model, groups, forward, parts)
        if groups.tp.rank():  # they hold copies
            found.zero_()
        torch.distributed.all_reduce(found)
        return found.cpu().numpy()

    @contextlib.contextmanager
    def _starting_weights(self, model: list[Any]) -> Iterator[None]:
        """A resumed run needs them for pairs that it has not met, as after it is lengthened or given other data."""
        if self._config.peft:
            with self._config.peft.disable_adapter(model):
                yield
            return
        if not from_rank_0(lambda: os.path.isdir(self._weights)):
            needs = f"the run's new pairs must be scored by the weights that it began on, {self._weights}"
            sys.exit(refuse(f"{needs}, which are gone; put them back, or go back to the run's data and length"))
        tensors = [each.data for chunk in model for each in (*chunk.module.parameters(), *chunk.module.buffers())]
        trained = [each.to("cpu", copy=True) for each in tensors]
        checkpointing._load_model_weights_from_checkpoint(self._weights, model)
        yield
        for tensor, kept in zip(tensors, trained, strict=True):
            tensor.copy_(kept)

    def _load(self, file: Path) -> tuple[str, Any]:
        if not file.exists():
            warn(f"{file.parent} has no {REFERENCE_FILE}, so the reference model scores the pairs again")
            return self._weights, self._reference
        with numpy.load(file) as stored:
            return str(stored["weights"]), stored["sums"] if str(stored["data"]) == self._name else self._reference

    def save(self, checkpoint: Path) -> None:
        content = io.BytesIO()  # a zip file is written out of order, which is slow on a bucket
        numpy.savez(content, weights=self._weights, data=self._name, sums=self._reference)
        (checkpoint / REFERENCE_FILE).write_bytes(content.getvalue())
