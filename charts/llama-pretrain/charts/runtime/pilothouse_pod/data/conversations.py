"""Reads each accepted form of chat record into the messages that Hugging Face's chat templates take."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from pilothouse_pod.data.formats import BadRecord

_MARKS = ("label", "kto_tag", "train", "trainable")  # false marks a record or turn that carries no loss
_TEXTS = ("prompt", "completion", "instruction", "output")  # which may be empty
_WEIGHTS = ("weight", "loss_weight")
FIELDS = (
    *("messages", "conversations", "prompt", "completion", "chosen", "rejected", "system", "tools", *_MARKS),
    *("instruction", "input", "output", "history"),  # Alpaca's
    "question",  # the prompt of Orca's pairs
)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "observation": "tool",
    "ipython": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
}


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    answers: list[int]  # the messages that carry loss
    tools: list[Any] | None = None
    plain: bool = False  # a prompt and a completion as strings, which need no template


def calls_of(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The name and arguments of each tool that it calls."""
    functions = (call.get("function", call) for call in message.get("tool_calls", ()) if isinstance(call, dict))
    return [function for function in functions if isinstance(function, dict)]


def fields_of(record: Any) -> dict[str, Any]:
    """A table has an empty cell for a field that its record lacks."""
    given = record if isinstance(record, dict) else {}
    return {key: value for key, value in given.items() if value is not None and (value != "" or key in _TEXTS)}


def conversation_of(record: Any) -> Conversation:
    fields = fields_of(record)
    turns, prompt_turns = _turns(fields)
    messages = [message_of(turn) for turn in turns]
    if not messages:
        raise BadRecord("has no messages")
    trainable = _is_trainable(fields)
    scored = [
        n >= prompt_turns and trainable and _is_trainable(turn) and _has_weight(turn) for n, turn in enumerate(turns)
    ]
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, message_of({"role": "system", "content": fields["system"]}))
        scored.insert(0, False)
    answers = [n for n, message in enumerate(messages) if scored[n] and message["role"] == "assistant"]
    plain = isinstance(fields.get("prompt"), str) and isinstance(fields.get("chosen", fields.get("completion")), str)
    tools = _listed(_unquoted(fields.get("tools") or [])) or None
    # Raises UnicodeEncodeError for half of a surrogate pair, which JSON can spell and no tokenizer takes.
    json.dumps([messages, tools], ensure_ascii=False, default=str).encode()
    return Conversation(messages, answers, tools, plain)


def _turns(fields: dict[str, Any]) -> tuple[list[Any], int]:
    """The record's turns, and how many of them at the start are only the prompt."""
    given = _unquoted(fields.get("messages", fields.get("conversations")))
    if "chosen" in fields and "rejected" in fields:  # only the preferred answer is one to imitate
        return side_of(fields, "chosen")
    if given is not None:
        return _listed(given), 0
    if "prompt" in fields and "completion" in fields:
        prompt = _as_turns(fields["prompt"], "user")
        return prompt + _as_turns(fields["completion"], "assistant"), len(prompt)
    if "instruction" in fields and "output" in fields:
        return _alpaca_prompt(fields) + _as_turns(fields["output"], "assistant"), 0
    found = f"; it has {', '.join(fields):.100}" if fields else ""
    raise BadRecord(f"needs messages, conversations, prompt and completion, or instruction and output{found}")


def side_of(fields: dict[str, Any], name: str) -> tuple[list[Any], int]:
    """As `_turns`, for the conversation that ends in chosen, or in rejected."""
    answer = _as_turns(fields[name], "assistant")
    if answer and message_of(answer[0])["role"] != "assistant":  # it repeats the prompt
        return answer, len(answer) - 1
    given = _unquoted(fields.get("messages", fields.get("conversations")))
    prompt = _as_turns(fields.get("prompt", fields.get("question", [])), "user") if given is None else _listed(given)
    if not prompt and "instruction" in fields:
        prompt = _alpaca_prompt(fields)
    if not prompt:
        raise BadRecord("has chosen and rejected, and no prompt")
    return prompt + answer, len(prompt)


def _alpaca_prompt(fields: dict[str, Any]) -> list[Any]:
    turns = []
    for pair in _listed(_unquoted(fields.get("history", []))):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise BadRecord(f"has {pair!r:.40} in its history, where a question and its answer should be")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    question = "\n\n".join(str(fields[key]) for key in ("instruction", "input") if fields.get(key, "") != "")
    return [*turns, {"role": "user", "content": question}]


def _as_turns(value: Any, role: str) -> list[Any]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return [value] if isinstance(value, dict) else _listed(value)


def _is_trainable(fields: dict[str, Any]) -> bool:
    """Of a record or a turn. A label of 0 may be a class, so only false counts."""
    return not any(str(fields.get(key)).lower() == "false" for key in _MARKS)


def _has_weight(turn: dict[str, Any]) -> bool:
    weights = {key: turn[key] for key in _WEIGHTS if turn.get(key) is not None}
    for key, weight in weights.items():
        if _unquoted(weight) not in (0, 1):
            raise BadRecord(f"has {key}={weight!r:.20} in a message; every answer weighs the same, so give 0 or 1")
    return all(map(_unquoted, weights.values()))


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise BadRecord(f"has {value!r:.40} where a list should be")
    return list(value)


def _unquoted(value: Any) -> Any:
    """Parses JSON text, and leaves anything else as it is. OpenAI's format quotes what templates want as objects."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def message_of(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise BadRecord(f"has {turn!r:.40} where a message should be")
    message = {key: value for key, value in turn.items() if value not in (None, []) and key not in _WEIGHTS}
    name = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content"))
    role = _ROLES.get(str(name).strip().lower())
    if not role:
        raise BadRecord(f"has the role {name!r:.40}; use system, user, assistant or tool")
    if str(name).strip().lower() == "function_call":
        message["tool_calls"], content = _calls_in(content), ""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    for call in _listed(message.get("tool_calls", [])):
        content = content or ""
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict):
            function["arguments"] = _unquoted(function.get("arguments", {}))
    if content is None:
        raise BadRecord(f"has no content in the {role}'s message")
    if not isinstance(content, str):
        raise BadRecord(f"has {content!r:.40} as what the {role} says; it must be text")
    return message | {"role": role, "content": content}


def _calls_in(content: Any) -> list[dict[str, Any]]:
    """ShareGPT's function_call turn holds the JSON of one call, or of several."""
    parsed = _unquoted(content)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not (calls and all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls)):
        raise BadRecord(f"has {content!r:.40} as a function_call; it must be JSON with a name and arguments")
    return [{"type": "function", "function": call} for call in calls]
