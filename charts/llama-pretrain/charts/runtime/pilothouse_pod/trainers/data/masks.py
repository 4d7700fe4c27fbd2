"""A conversation's tokens, and which of them are answers.

transformers can say that only of a template with {% generation %} marks, and Megatron-Bridge refuses any other. Few
models have them, so here the answers are found by rendering the conversation with and without each one.
"""

import bisect
import contextlib
import copy
import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pilothouse_pod.inputs.conversations import Conversation
from pilothouse_pod.inputs.files import DataError
from pilothouse_pod.inputs.records import BadRecord

_STAND_IN = "\ue000answer\ue000"


class Marked(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the answers, each with the token that ends it


class Example(NamedTuple):
    tokens: list[int]
    scored: list[bool]


class Masker:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self._ending = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added))})")
        # What it puts before any text. A template writes that itself.
        first = tokenizer("a").input_ids[:1]
        self._opening = tokenizer.bos_token if first == [tokenizer.bos_token_id] else ""

    def mark(self, conversation: Conversation) -> Marked:
        tokenizer, messages = self._tokenizer, conversation.messages
        if tokenizer.chat_template:
            try:
                return self._mark_rendered(conversation)
            except BadRecord:
                with contextlib.suppress(BadRecord):
                    if conversation.calls():
                        return self._mark_rendered(_with_quoted_arguments(conversation))
                raise
        if not conversation.plain:
            raise DataError(
                f"{tokenizer.name_or_path} has no chat template; set training.data.tokenizer to that of the model's "
                "instruction-tuned version, or give records of prompt and completion"
            )
        prompt = self._opening + "".join(message["content"] for message in messages[:-1])
        text = prompt + messages[-1]["content"] + tokenizer.eos_token
        return Marked(text, [(len(prompt), len(text))])

    def encode(self, batch: Sequence[Marked]) -> list[Example]:
        texts = [marked.text for marked in batch]
        found = self._tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        examples = []
        for marked, tokens, offsets in zip(batch, found.input_ids, found.offset_mapping, strict=True):
            scored, (starts, ends) = [False] * len(tokens), zip(*offsets or [(0, 0)], strict=True)
            for start, end in marked.spans:
                first, last = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
                scored[first:last] = [True] * (last - first)
            examples.append(Example(tokens, scored))
        return examples

    def _mark_rendered(self, conversation: Conversation) -> Marked:
        text = self._render(conversation, conversation.messages)
        if names := [name for call in conversation.calls() if (name := str(call.get("name", ""))) not in text]:
            raise BadRecord(f"calls the tool {names[0]:.40}, which the chat template leaves out")
        return Marked(text, [self._span(conversation, text, n) for n in conversation.answers])

    def _render(self, conversation: Conversation, messages: list[dict[str, Any]], *, prompting: bool = False) -> str:
        try:
            options = {"tools": conversation.tools, "tokenize": False, "add_generation_prompt": prompting}
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # a template raises what it likes
            raise BadRecord(f"is refused by the chat template ({error!s:.200})") from None

    def _span(self, conversation: Conversation, text: str, n: int) -> tuple[int, int]:
        messages = conversation.messages
        prompt = self._render(conversation, messages[:n], prompting=True) if n else ""
        through = self._render(conversation, messages[: n + 1]) if n + 1 < len(messages) else text
        if n and through.startswith(prompt) and text.startswith(through):
            return len(prompt), len(through.rstrip())
        # Templates such as Qwen 3's and GPT-OSS's write a turn in another way once more follows it.
        other = [*messages[:n], {"role": "assistant", "content": _STAND_IN}, *messages[n + 1 :]]
        try:
            before, found, after = self._render(conversation, other).partition(_STAND_IN)
        except BadRecord:
            before = found = after = ""
        if found and text.endswith(after):
            start, end = len(_shared(before, text)), len(text) - len(after)
            start = min(start, len(prompt)) if n and text.startswith(prompt) else start
            return start, ending.end() if (ending := self._ending.match(text, end)) else end
        if n and text.startswith(prompt):  # a call of a tool, which its result refers to
            return len(prompt), len(_shared(through, text).rstrip())
        raise BadRecord(f"has an answer, message {n + 1}, that cannot be found in what the chat template writes")


def _with_quoted_arguments(conversation: Conversation) -> Conversation:
    """Most templates take a call's arguments as an object, and DeepSeek V3's as JSON text."""
    other = copy.deepcopy(conversation)
    for call in other.calls():
        call["arguments"] = json.dumps(call.get("arguments", {}), ensure_ascii=False, default=str)
    return other


def _shared(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071
