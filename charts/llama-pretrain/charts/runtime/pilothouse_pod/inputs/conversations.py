"""The three forms of a chat record, as the messages that Hugging Face's chat templates take."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from pilothouse_pod.inputs.records import BadRecord

FIELDS = ("messages", "conversations", "prompt", "completion", "system", "tools")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "observation": "tool",
    "ipython": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
}


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    answers: list[int]  # the messages that carry loss
    tools: list[Any] | None = None
    plain: bool = False  # a prompt and a completion as strings, which need no template

    def calls(self) -> list[dict[str, Any]]:
        """The name and arguments of each tool that is called."""
        calls = (call for message in self.messages for call in message.get("tool_calls", ()) if isinstance(call, dict))
        return [function for call in calls if isinstance(function := call.get("function", call), dict)]


def conversation_of(record: Any) -> Conversation:
    fields = {key: value for key, value in record.items() if value is not None} if isinstance(record, dict) else {}
    plain, unscored = False, 0
    if "messages" in fields or "conversations" in fields:
        turns = _listed(_unquoted(fields.get("messages", fields.get("conversations"))))
    elif "prompt" in fields and "completion" in fields:
        prompt, completion = fields["prompt"], fields["completion"]
        plain = isinstance(prompt, str) and isinstance(completion, str)
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else _listed(prompt)
        unscored = len(turns)
        turns += [{"role": "assistant", "content": completion}] if isinstance(completion, str) else _listed(completion)
    else:
        found = f"; it has {', '.join(fields):.100}" * bool(fields)
        raise BadRecord(f"needs messages, conversations, or prompt and completion{found}")
    if not (messages := [_message(turn) for turn in turns]):
        raise BadRecord("has no messages")
    scored = [n >= unscored and turn.get("weight") != 0 for n, turn in enumerate(turns)]
    if fields.get("system") and not (messages and messages[0]["role"] == "system"):
        messages, scored = [_message({"role": "system", "content": fields["system"]}), *messages], [False, *scored]
    answers = [n for n, message in enumerate(messages) if scored[n] and message["role"] == "assistant"]
    conversation = Conversation(messages, answers, _listed(_unquoted(fields.get("tools") or [])) or None, plain)
    json.dumps([messages, conversation.tools], ensure_ascii=False, default=str).encode()  # as in `text_of`
    return conversation


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise BadRecord(f"has {value!r:.40} where a list should be")
    return list(value)


def _unquoted(value: Any) -> Any:
    """OpenAI's format holds as JSON text what templates want as objects."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _message(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise BadRecord(f"has {turn!r:.40} where a message should be")
    message = {key: value for key, value in turn.items() if value not in (None, []) and key != "weight"}
    name, content = message.pop("from", message.get("role")), message.pop("value", message.get("content"))
    if not (role := _ROLES.get(str(name).strip().lower())):
        raise BadRecord(f"has the role {name!r:.40}; use system, user, assistant or tool")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    for call in _listed(message.get("tool_calls", [])):
        content = content or ""
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            function["arguments"] = _unquoted(function.get("arguments", {}))
    if content is None:
        raise BadRecord(f"has no content in the {role}'s message")
    if not isinstance(content, str):
        raise BadRecord(f"has {content!r:.40} as what the {role} says; it must be text")
    return message | {"role": role, "content": content}
