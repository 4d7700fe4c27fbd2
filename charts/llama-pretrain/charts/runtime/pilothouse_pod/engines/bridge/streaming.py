"""Gives Megatron-Bridge the data in the order `stream`, and saves each source's position with every checkpoint."""

import dataclasses
import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from megatron.bridge.training import setup
from megatron.bridge.training.config import DatasetProvider

from pilothouse_pod.checkpoints.store import newest_of_megatron
from pilothouse_pod.data import lineage, run_order, token_files
from pilothouse_pod.data.stream import Stream
from pilothouse_pod.data.token_files import Numbers
from pilothouse_pod.engines.blend import MIN_DOCUMENTS, repeats
from pilothouse_pod.engines.bridge import saving
from pilothouse_pod.engines.bridge.rank_zero import from_rank_0, say, warn
from pilothouse_pod.engines.command import StreamOptions
from pilothouse_pod.records import data_order, prepared
from pilothouse_pod.records.checkpoint_files import MEGATRON
from pilothouse_pod.records.data_order import IDLE, ORDER_FILE, DataOrder
from pilothouse_pod.records.exit_codes import refuse
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.whole_file import write_whole
from pilothouse_pod.spec.run import WEIGHTS, Run

STEPS_AHEAD = 4
_ALIGNMENT = 128  # of the tokens that a rank holds; the FP8 and FP4 kernels need it
_DOCUMENTS_TO_SEE = 64
_SOURCES_NAMED = 20

Batch = dict[str, Any]


@dataclasses.dataclass(kw_only=True)
class StreamProvider(DatasetProvider):  # type: ignore[misc]
    """Its fields go into each checkpoint's run_config.yaml."""

    seq_length: int
    dataloader_type: str = "external"
    skip_getting_attention_mask_from_dataset: bool = True  # if false, the middle of a pipeline reads batches too

    def build_datasets(self, context: Any) -> tuple[Any, Any, None]:
        training, validation = self.batches(context.pg_collection.dp)
        return training, validation, None


@dataclasses.dataclass(frozen=True)
class _Opened:
    """What rank 0 has read for all, so that a bucket gets its requests once."""

    training: Stream
    validation: Stream | None
    separator: int | None  # set if documents are masked


class StreamedData:
    """Create it before the configuration is final. It opens the data once Bridge has loaded the checkpoint."""

    def __init__(self, config: Any, run: Run, options: StreamOptions) -> None:
        self._config, self._run, self._options = config, run, options
        if not run.data.chat:
            config.dataset = StreamProvider(
                seq_length=config.model.seq_length,
                num_workers=config.dataset.num_workers,
                skip_getting_attention_mask_from_dataset=not run.data.mask_documents,
            )
            config.dataset.batches = self._batches  # no field, since it cannot be written down
        set_up = setup.setup_data_iterators

        def open_and_set_up(*, train_state: Any, **keywords: Any) -> Any:
            self._step: int = train_state.step
            self._opened = from_rank_0(self._open)
            return set_up(train_state=train_state, **keywords)

        setup.setup_data_iterators = open_and_set_up
        saving.when_finishing(self._save_positions)

    def _open(self) -> _Opened:
        run, step = self._run, self._step
        made = prepared.read(Path(self._options.prepared)) if self._options.prepared else None
        checkpoint, inherits = self._config.checkpoint, run.checkpoint.inherit == WEIGHTS
        loaded = checkpoint.load if step else inherits and checkpoint.pretrained_checkpoint
        saved = data_order.read(newest_of_megatron(Path(loaded))) if loaded else None
        if made and saved and run.phase.parent and (problem := lineage.exposed(made, saved)):
            sys.exit(refuse(problem))
        if loaded and not saved:
            warn("the checkpoint does not say where in its data it was, so every source starts at its beginning")
        try:
            orders = run_order.orders(run, made, saved, step)
        except FileNotFoundError as error:
            why = "which the run needs this once to find its place in the other files"
            sys.exit(refuse(f"there is no {error.filename}, {why}; put it back until the run has saved"))
        training, validation = Stream(orders.training), Stream(orders.validation) if orders.validation else None
        training.load_windows(step)
        self.held_out = orders.held_out  # on rank 0 only
        if run.validation.interval and not (validation or run.data.chat or run.validation.sets):
            needs = f"{MIN_DOCUMENTS} documents and a training.data.heldOut above 0 at its first start"
            warn(f"no document is held out, so the run does not validate on its own text; that takes {needs}")
        if loaded:
            self._describe_resume(training, saved)
        self._record = dataclasses.asdict(orders.training)
        write_whole(Path(self._options.output, ORDER_FILE), json.dumps(self._record).encode())
        separator = made.separator_id if made and made.separator_id is not None else None
        if run.data.mask_documents and separator is None:
            separator = _separator_in(orders.training)
        return _Opened(training, validation, separator if run.data.mask_documents else None)

    def _describe_resume(self, stream: Stream, saved: DataOrder | None) -> None:
        period, order, positions = stream.order.periods[-1], stream.order, stream.positions(self._step)
        for n, name in enumerate(period.sources[:_SOURCES_NAMED]):
            feeds = [each for each in zip(period.feeds, positions, strict=True) if each[0].source == n]
            epochs = sum(position for _, position in feeds) / sum(stream.shuffle_of(feed).size for feed, _ in feeds)
            if epochs or not order.packed:
                say(f"[pilothouse] {name} goes on after {counted(float(f'{epochs:.3g}'), 'epoch')}")
        if saved and not (order.packed or saved.packed):
            before, now = (_files_in_use(each) for each in (saved, order))
            for files, what in ((now.keys() - before, "new or changed"), (before.keys() - now, "no longer read")):
                if files:
                    first = min((now | before)[key] for key in files)
                    say(f"[pilothouse] {what} since the checkpoint: {counted(len(files), 'file')}, from {first} on")
        run, at_end = self._run, run_order.epochs(self._run, stream, self._step)
        warnings = repeats(run, {name: each.own for name, each in at_end.items()})
        if not warnings and (run.origin.step or lineage.is_descendant(run)):
            in_all = {name: each.in_all for name, each in at_end.items()}
            warnings = repeats(run, in_all, "counting the runs before it, this one")
        for warning in warnings:
            warn(warning)

    def _save_positions(self, checkpoint: Path) -> None:
        if step := MEGATRON.step_of(checkpoint.name):
            record = self._record | {"step": step, "positions": self._opened.training.positions(step)}
            (checkpoint / ORDER_FILE).write_text(json.dumps(record))

    def packs_for(self, rank: int, replicas: int, size: int) -> Iterable[list[int]]:
        count = self._run.global_batch_size // self._run.sequences_per_pack // replicas
        stream, done = self._opened.training, self._step

        class MicroBatches:
            def __iter__(self) -> Iterator[list[int]]:
                for step in itertools.count(done + 1):
                    packs = stream.packs(step, rank * count, count)
                    yield from (packs[first : first + size] for first in range(0, count, size))

        return MicroBatches()

    def _batches(self, group: Any) -> tuple[Iterator[Batch], Iterator[Batch] | None]:
        """Of training, and of Bridge's validation, where ours cannot run. `group` is that of the replicas."""
        config, opened = self._config, self._opened
        place = {"rank": group.rank(), "replicas": group.size(), "separator": opened.separator}
        place |= {"reads_ahead": config.dataset.num_workers > 0, "pins": config.dataset.pin_memory}
        training = micro_batches(opened.training, itertools.count(self._step + 1), self._run, **place)
        if not opened.validation:
            config.validation.eval_iters = 0
            return training, None
        steps = itertools.cycle(range(1, config.validation.eval_iters + 1))
        return training, micro_batches(opened.validation, steps, self._run, **place)


def micro_batches(
    stream: Stream,
    steps: Iterator[int],
    run: Run,
    *,
    rank: int,
    replicas: int,
    separator: int | None = None,
    reads_ahead: bool = True,
    pins: bool = True,
) -> Iterator[Batch]:
    """A process reads steps ahead of the trainer. It starts at the first batch, which some ranks never ask for."""
    count = run.global_batch_size // replicas
    loader = torch.utils.data.DataLoader(
        _Share(stream, rank * count, count, run, separator),
        sampler=steps,
        batch_size=None,
        num_workers=int(reads_ahead),
        prefetch_factor=STEPS_AHEAD if reads_ahead else None,
        pin_memory=pins and torch.cuda.is_available(),
        generator=torch.Generator(),  # or it would draw from the run's own random numbers
    )
    for step in loader:
        yield from step


class _Share(torch.utils.data.Dataset[list[Batch]]):
    """A rank's micro batches, by step. It gets neighbouring sequences of the batch, which lie in few blocks."""

    def __init__(self, stream: Stream, first: int, count: int, run: Run, separator: int | None) -> None:
        self._stream, self._first, self._count, self._run, self._separator = stream, first, count, run, separator

    def __getitem__(self, step: int) -> list[Batch]:
        sequences, size = self._stream.sequences(step, self._first, self._count), self._run.micro_batch_size
        if self._separator is not None:
            return [masked(row, self._separator, self._run.layout.cp, self._run.layout.tp) for row in sequences]
        rows, length = torch.from_numpy(sequences), sequences.shape[1] - 1
        same = {"loss_mask": torch.ones(size, length), "position_ids": torch.arange(length).repeat(size, 1)}
        tokens, labels = rows[:, :-1].contiguous().split(size), rows[:, 1:].contiguous().split(size)
        return [{"tokens": each, "labels": its} | same for each, its in zip(tokens, labels, strict=True)]


def masked(sequence: Numbers, separator: int, cp: int, tp: int) -> Batch:
    """One sequence as Bridge packs examples. Padding counts as the end of its document, which nothing attends to."""
    length = len(sequence) - 1
    edges = numpy.concatenate([[0], numpy.flatnonzero(sequence[: length - 1] == separator) + 1, [length]])
    sizes = numpy.diff(edges)
    padded = sizes.copy()
    if cp > 1:
        padded += -sizes % (2 * cp)
        padded[-1] += -padded.sum() % (cp * math.lcm(_ALIGNMENT, tp))
    ends = numpy.cumsum(padded)
    places = numpy.arange(length) + numpy.repeat(ends - padded - edges[:-1], sizes)

    def spread(values: Any, dtype: Any) -> Any:
        row = numpy.zeros(ends[-1], dtype)
        row[places] = values
        return torch.from_numpy(row)[None]

    return {
        "tokens": spread(sequence[:-1], numpy.int64),
        "labels": spread(sequence[1:], numpy.int64),
        "loss_mask": spread(1, numpy.float32),
        "position_ids": torch.from_numpy(numpy.arange(ends[-1]) - numpy.repeat(ends - padded, padded))[None],
        "cu_seqlens": torch.tensor([[0, *ends.tolist(), -1]], dtype=torch.int32),
        "cu_seqlens_argmin": torch.tensor([[len(ends) + 1]]),
        "max_seqlen": torch.tensor([[int(padded.max())]], dtype=torch.int32),
    }


def _files_in_use(order: DataOrder) -> dict[str, str]:
    """Their paths, by key."""
    feeds = [feed for feed in order.periods[-1].feeds if feed.source != IDLE]
    return {file.key: file.path for feed in feeds for file in order.files_of(feed)}


def _separator_in(order: DataOrder) -> int:
    """Of data that was tokenised elsewhere: the token that ends each source's first documents, and is nowhere else."""
    ends, inside = set(), set()
    for feed in (feed for feed in order.periods[-1].feeds if feed.source != IDLE):
        extent = order.files_of(feed)[0].extents[0]
        starts = token_files.starts(token_files.read_file, extent, 0, min(extent.documents, _DOCUMENTS_TO_SEE))
        tokens = token_files.tokens(token_files.read_file, extent, 0, int(starts[-1]) or extent.tokens)
        lasts = numpy.unique([*starts[starts > 0], len(tokens)]) - 1
        ends |= set(tokens[lasts].tolist())
        inside |= set(numpy.delete(tokens, lasts).tolist())
    if len(ends) > 1 or ends & inside:
        rule = "training.data.maskDocuments needs one token that ends every document of training.data.paths"
        sys.exit(refuse(f"{rule}, and they have none; tokenise them with --append-eod, or give the text as data.raw"))
    return int(ends.pop())
