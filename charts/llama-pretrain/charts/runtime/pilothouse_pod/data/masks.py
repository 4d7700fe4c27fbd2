"""A conversation's tokens, and which of them are answers."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

from pilothouse_pod.data.answers import answers_of
from pilothouse_pod.data.conversations import Conversation
from pilothouse_pod.data.files import DataError
from pilothouse_pod.data.template import ChatTemplate


class Marked(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the answers, each with the token that ends it


class Encoded(NamedTuple):
    tokens: list[int]
    spans: list[tuple[int, int]]  # the same, in tokens


class Masker:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer)
        # What it puts before any text. A template writes that itself.
        first = tokenizer("a").input_ids[:1]
        self._opening = tokenizer.bos_token if first == [tokenizer.bos_token_id] else ""

    def mark(self, conversation: Conversation) -> list[Marked]:
        """Answers share a text for as long as the template leaves what it has written as it is."""
        if not self._tokenizer.chat_template:
            return self._mark_plain(conversation)
        texts: list[Marked] = []
        for text, start in answers_of(self._template, conversation):
            goes_on = texts and start >= len(texts[-1].text) and text.startswith(texts[-1].text)
            earlier = texts.pop().spans if goes_on else []
            texts.append(Marked(text, [*earlier, (start, len(text))]))
        return texts

    def encode(self, batch: Sequence[Marked]) -> list[Encoded]:
        if not batch:
            return []
        texts = [marked.text for marked in batch]
        found = self._tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        encoded = []
        for marked, tokens, offsets in zip(batch, found.input_ids, found.offset_mapping, strict=True):
            starts, ends = zip(*offsets, strict=True)
            spans = [(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)) for start, end in marked.spans]
            encoded.append(Encoded(tokens, spans))
        return encoded

    def _mark_plain(self, conversation: Conversation) -> list[Marked]:
        tokenizer, messages = self._tokenizer, conversation.messages
        if not conversation.plain:
            raise DataError(
                f"{tokenizer.name_or_path} has no chat template; set training.data.tokenizer to that of the model's "
                "instruction-tuned version, or give records of prompt and completion"
            )
        prompt = self._opening + "".join(message["content"] for message in messages[:-1])
        text = prompt + messages[-1]["content"] + tokenizer.eos_token
        return [Marked(text, [(len(prompt), len(text))])] if conversation.answers else []
