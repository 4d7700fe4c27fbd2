"""Text, conversations and a tokenizer, for a rehearsal that cannot reach the real ones."""

import json
from pathlib import Path
from random import Random
from typing import Any

_BOATS = ("Gannet", "Petrel", "Dunlin", "Fulmar", "Curlew", "Puffin")
_WEATHER = ("calm", "foggy", "windy", "wet", "clear")
_END, _TURN_START, _TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
# It writes tools and reasoning too, since the data stage refuses a record of which the template leaves a part out.
_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def exchanges(seed: int | str, count: int = 100) -> list[tuple[str, str]]:
    draw, found = Random(seed), []
    for _ in range(count):
        boat, berth, weather = draw.choice(_BOATS), draw.randrange(1, 100), draw.choice(_WEATHER)
        found.append((f"May the {boat} take berth {berth}?", f"Yes, berth {berth} is free. It is {weather} today."))
    return found


def documents(seed: int | str) -> list[str]:
    return [" ".join(exchange) for exchange in exchanges(seed)]


def conversations(*, templated: bool) -> list[dict[str, Any]]:
    """A prompt and a completion need no chat template."""
    if not templated:
        return [{"prompt": question, "completion": f" {answer}"} for question, answer in exchanges(0)]
    return [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in exchanges(0)
    ]


def pairs() -> list[dict[str, Any]]:
    return [{"prompt": question, "chosen": f" {answer}", "rejected": " No."} for question, answer in exchanges(0)]


def write_tokenizer(folder: Path) -> None:
    """One token for each byte, so that it takes any text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END, _TURN_START, _TURN_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
