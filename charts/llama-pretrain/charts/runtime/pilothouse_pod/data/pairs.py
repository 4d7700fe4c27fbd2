"""Reads each accepted form of preference record into two conversations that share their prompt."""

from typing import Any, NamedTuple

from pilothouse_pod.data.conversations import Conversation, conversation_of, fields_of, message_of, side_of
from pilothouse_pod.data.formats import BadRecord

_SIDES = ("chosen", "rejected")


class Pair(NamedTuple):
    chosen: Conversation
    rejected: Conversation
    prompt: list[dict[str, Any]]  # the messages that they share


def pair_of(record: Any) -> Pair:
    """The assistant's turns carry loss from the first in which the two differ."""
    fields = fields_of(record)
    if missing := [name for name in _SIDES if name not in fields]:
        way_out = "; conversations go with training.task=sft" if len(missing) == len(_SIDES) else ""
        raise BadRecord(f"has no {' and no '.join(missing)}, which training.task=dpo needs{way_out}")
    (chosen, given), (rejected, _) = (side_of(fields, name) for name in _SIDES)
    ours, theirs = ([message_of(turn) for turn in turns] for turns in (chosen, rejected))
    shared = next((n for n, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one != other), None)
    if shared is None:  # a tie, or one goes on where the other ends
        shared = given if len(ours) == len(theirs) else min(len(ours), len(theirs))
    for name, messages in zip(_SIDES, (ours, theirs), strict=True):
        if len(messages) <= shared or messages[-1]["role"] != "assistant":
            raise BadRecord(f"has no answer of its own at the end of {name}")
        if messages[shared]["role"] != "assistant":
            raise BadRecord("has another prompt in chosen than in rejected; they may differ only from an answer on")
    rest = {key: value for key, value in fields.items() if key not in (*_SIDES, "messages", "conversations")}
    # Three texts stay so, since those need no chat template.
    are_texts = all(isinstance(fields.get(key), str) for key in ("prompt", *_SIDES)) and len(chosen) == 2
    one, other = (
        conversation_of(
            rest
            | ({"completion": fields[name]} if are_texts else {"prompt": turns[:shared], "completion": turns[shared:]})
        )
        for name, turns in zip(_SIDES, (chosen, rejected), strict=True)
    )
    return Pair(one, other, one.messages[: len(one.messages) - len(chosen) + shared])
