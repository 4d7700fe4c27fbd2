"""Choosing which records are held out, by their content."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pilothouse_pod.data import chat, raw, records
from pilothouse_pod.data.conversations import FIELDS, conversation_of
from pilothouse_pod.data.files import Piece, Source
from pilothouse_pod.data.pairs import pair_of
from pilothouse_pod.engines.blend import MIN_DOCUMENTS
from pilothouse_pod.records.prepared import HeldOut
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run

_FEWEST_EXAMPLES = 3


def choose(run: Run, sources: Sequence[Source], share: float) -> HeldOut:
    """An engine that validates on each source needs a record of each."""
    of_all = _choose(run, sources, share)
    apart = sources if len(sources) > 1 and engine_of(run).streams else ()
    draws = {_choose(run, [source], share).also for source in apart} - {of_all.also}
    return replace(of_all, of_sources=tuple(sorted(draw for draw in draws if draw is not None)))


def _choose(run: Run, sources: Sequence[Source], share: float) -> HeldOut:
    """It reads until the share has taken a record and left one, so about 1 / `share` of them."""
    by_share, fewest = HeldOut(share=share), MIN_DOCUMENTS if run.data.raw else _FEWEST_EXAMPLES
    held: set[int] = set()
    kept: set[int] = set()
    for draw in _draws(run, sources) if share else ():
        (held if by_share.takes(draw) else kept).add(draw)
        if held and kept and len(held) + len(kept) >= fewest:
            return by_share
    return HeldOut(share=share, also=min(kept)) if len(kept) >= fewest else HeldOut()


def _draws(run: Run, sources: Sequence[Source]) -> Iterator[int]:
    """Of the records that can be learnt from. The bad ones are reported when they are tokenised."""

    def draw_of(record: Any) -> int | None:
        if run.data.raw:
            text = records.text_of(record, run.data.text_field)
            return raw.draw_of(text) if text.strip() else None
        if run.task == "dpo":
            return chat.draw_of(pair_of(record).prompt)
        conversation = conversation_of(record)
        return chat.draw_of(conversation.messages) if conversation.answers else None

    columns = [run.data.text_field] if run.data.raw else FIELDS
    for file in (file for source in sources for file in source.files):
        found = records.Reader(Piece(file, 0, file.size), lambda *_: None, columns).records(draw_of)
        yield from (draw for _, draw in found if draw is not None)
