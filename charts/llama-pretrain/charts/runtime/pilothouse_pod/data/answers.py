"""Each answer of a conversation as the model must write it: after the prompt that it will get, and with nothing lost.

transformers finds answers only in a template with {% generation %} marks, and Megatron-Bridge refuses any other. Few
models have them. And templates are made for prompting: they drop earlier reasoning, move the system message or keep
one call of two. So each answer is rendered as the conversation's last, and compared with what the record holds.
"""

import contextlib
import copy
import itertools
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pilothouse_pod.data.conversations import Conversation, calls_of
from pilothouse_pod.data.records import BadRecord
from pilothouse_pod.data.template import REASONING_KEYS, STAND_IN, ChatTemplate, Message

_EMPTY_REASONING = re.compile(r"(<think>\s*)?</think>\s*$")
_LONGEST_OPENING = 64  # characters that a template may write between its prompt and what the answer says


class Answer(NamedTuple):
    text: str  # the conversation up to the answer's stop token
    start: int


def answers_of(template: ChatTemplate, conversation: Conversation) -> list[Answer]:
    """Where the template would lose something, the conversation is tried in other forms that say the same."""
    try:
        return _answers(template, conversation)
    except BadRecord:
        forms = (_one_call_a_turn, _system_in_the_question, _quoted_arguments)
        useful = [form for form in forms if form(conversation) != conversation]
        for count in range(1, len(useful) + 1):
            for chosen in itertools.combinations(useful, count):
                other = conversation
                for form in chosen:
                    other = form(other)
                with contextlib.suppress(BadRecord):
                    return _answers(template, other)
        raise


def _answers(template: ChatTemplate, conversation: Conversation) -> list[Answer]:
    messages = conversation.messages
    if template.reads_reasoning:
        messages = [_with_reasoning_apart(message) for message in messages]
    answers, checked = [], 0
    for n in conversation.answers:
        turn = _Turn(template, conversation, messages[:n])
        for earlier in range(checked, n):
            turn.check_in_prompt(earlier)
        answers.append(turn.answer(messages[n], messages[n + 1] if n + 1 < len(messages) else None))
        checked = n + 1
    return answers


class _Turn:
    """The assistant's turn after these messages."""

    def __init__(self, template: ChatTemplate, conversation: Conversation, history: list[Message]) -> None:
        self._template, self._tools, self._history = template, conversation.tools, history
        self._prompt = template.render(history, self._tools, prompting=True) if history else ""

    def check_in_prompt(self, n: int) -> None:
        history = self._history

        def prompt_with(other: Message) -> str:
            return self._template.render([*history[:n], other, *history[n + 1 :]], self._tools, prompting=True)

        _check_written(history[n], self._prompt, prompt_with)

    def answer(self, message: Message, following: Message | None) -> Answer:
        text = self._through(message)
        agreed = len(_shared(self._prompt, text))
        _check_written(message, text, self._through, skip=agreed)
        reasoning = _reasoning_of(message)
        if reasoning not in text[agreed:]:
            text = self._with_reasoning(message, reasoning)
        if self._history and text.startswith(self._prompt):
            start = len(self._prompt)
        else:
            text, start = self._after_the_prompt(text)
        return Answer(text[:start] + self._template.close(text[start:], following), start)

    def _through(self, message: Message) -> str:
        return self._template.render([*self._history, message], self._tools)

    def _with_reasoning(self, message: Message, reasoning: str) -> str:
        """DeepSeek's templates cut it from every answer, so it is put back where their models write it."""
        said: str = message["content"]
        before, found, after = self._through(message | {"content": STAND_IN}).partition(STAND_IN)
        if not (found and (self._template.knows_reasoning or "</think>" in said)):
            raise BadRecord("has reasoning, which the chat template leaves out; put it in the content, or remove it")
        if reasoning not in said:
            said = f"<think>\n{reasoning}\n</think>\n\n{said.rpartition('</think>')[2].lstrip()}"
        elif "<think>" not in said:
            said = f"<think>\n{said}"
        return _EMPTY_REASONING.sub("", before) + said + after

    def _after_the_prompt(self, text: str) -> tuple[str, int]:
        """For a template that writes the earlier turns, or this one's opening, in another way when it prompts."""
        agreed = len(_shared(self._prompt, text))
        if self._history and len(self._template.render(self._history, self._tools)) < agreed:
            return text, agreed  # the prompt opens the turn in its own way, such as with <think>
        before, found, _ = self._through({"role": "assistant", "content": STAND_IN}).partition(STAND_IN)
        if not found:
            raise BadRecord("has an answer that the chat template leaves out")
        opened = _shared(before, text)
        if not self._history or self._prompt.startswith(opened):
            return text, len(opened)
        # Mistral's has the system message only in a prompt. The answer goes on where the two texts end alike.
        backwards = self._prompt[::-1]
        cuts = range(len(opened), max(0, len(opened) - _LONGEST_OPENING), -1)
        cut = max(cuts, key=lambda end: len(_shared(backwards, opened[:end][::-1])), default=0)
        return self._prompt + text[cut:], len(self._prompt)


def _check_written(message: Message, text: str, render: Callable[[Message], str], skip: int = 0) -> None:
    """`text` is what `render` makes of the message. A template may escape a text, but must not pass over it."""

    def changes(other: Message) -> bool:
        with contextlib.suppress(BadRecord):
            return render(other) != text
        return True

    said = message["content"].rpartition("</think>")[2] if message["role"] == "assistant" else message["content"]
    if said.strip() not in text[skip:] and not changes(message | {"content": STAND_IN}):
        raise BadRecord(f"has a message of the {message['role']}, {said!r:.40}, which the chat template leaves out")
    for n, call in enumerate(calls_of(message)):
        for key, stand_in in (("name", STAND_IN), ("arguments", type(call.get("arguments", ""))())):
            if call.get(key) in (None, {}, "", "{}"):
                continue
            other = copy.deepcopy(message)
            calls_of(other)[n][key] = stand_in
            if not changes(other):
                raise BadRecord(f"calls the tool {call.get('name', '')!s:.40}, which the chat template leaves out")


def _reasoning_of(message: Message) -> str:
    given = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
    return str(given or message["content"].rpartition("</think>")[0].replace("<think>", "", 1)).strip()


def _with_reasoning_apart(message: Message) -> Message:
    """In whichever field the template reads, and out of the content."""
    if message["role"] != "assistant" or not (reasoning := _reasoning_of(message)):
        return message
    before, found, said = message["content"].rpartition("</think>")
    moved = found and before.replace("<think>", "", 1).strip() == reasoning
    return message | dict.fromkeys(REASONING_KEYS, reasoning) | ({"content": said.lstrip()} if moved else {})


def _quoted_arguments(conversation: Conversation) -> Conversation:
    """Most templates take a call's arguments as an object, and DeepSeek V3's as JSON text."""
    other = copy.deepcopy(conversation)
    for message in other.messages:
        for call in calls_of(message):
            call["arguments"] = json.dumps(call.get("arguments", {}), ensure_ascii=False, default=str)
    return other


def _system_in_the_question(conversation: Conversation) -> Conversation:
    system, *rest = conversation.messages
    if system["role"] not in ("system", "developer") or not rest or rest[0]["role"] != "user":
        return conversation
    question = rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}
    return replace(conversation, messages=[question, *rest[1:]], answers=[n - 1 for n in conversation.answers])


def _one_call_a_turn(conversation: Conversation) -> Conversation:
    """Each call is followed by its result. A turn stays whole unless every call of it has one."""
    given, messages, answers, n = conversation.messages, list[Message](), list[int](), 0
    while n < len(given):
        calls = given[n].get("tool_calls", [])
        results = list(itertools.takewhile(lambda message: message["role"] == "tool", given[n + 1 :]))
        turns = [[given[n]]]
        if len(calls) > 1 and len(results) == len(calls):
            by_id = {str(result.get("tool_call_id")): result for result in results}
            ids = [str(call.get("id") if isinstance(call, dict) else None) for call in calls]
            if len(by_id) == len(calls) and by_id.keys() == set(ids):
                results = [by_id[each] for each in ids]
            speakers = [given[n], *[{"role": "assistant", "content": ""}] * (len(calls) - 1)]
            turns = [
                [speaker | {"tool_calls": [call]}, result]
                for speaker, call, result in zip(speakers, calls, results, strict=True)
            ]
        for turn in turns:
            if n in conversation.answers:
                answers.append(len(messages))
            messages += turn
        n += 1 + (len(results) if len(turns) > 1 else 0)
    return replace(conversation, messages=messages, answers=answers)


def _shared(one: str, other: str) -> str:
    return one if other.startswith(one) else os.path.commonprefix([one, other])  # noqa: RUF071
