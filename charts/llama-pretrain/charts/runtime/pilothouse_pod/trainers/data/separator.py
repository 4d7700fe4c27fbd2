"""The token that ends each document of raw text."""

from typing import Any

from pilothouse_pod.inputs.files import DataError
from pilothouse_pod.trainers.data.template import Template

# What base models end a document with: GPT-2, Qwen and GPT-OSS; Llama 3; Gemma; Llama 2 and Mistral; DeepSeek; Kimi.
_DOCUMENT_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<｜end▁of▁sentence｜>", "[EOS]")
_TURN_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<|end|>", "<|return|>")


def separator_of(tokenizer: Any, asked: str = "") -> int:
    """`asked` is a token or its id. A chat model's eos_token ends a turn, so by default its base model's is taken."""
    vocabulary: dict[str, int] = tokenizer.get_vocab() if asked else tokenizer.get_added_vocab()
    if asked.isdecimal() and int(asked) < len(tokenizer):
        return int(asked)
    if asked and asked not in vocabulary:
        offered = ", ".join(tokenizer.all_special_tokens[:6])
        raise DataError(
            f"training.data.separator={asked:.60} is no token of {tokenizer.name_or_path}; "
            f"give an id below {len(tokenizer)}, or one token, such as {offered}"
        )
    eos = tokenizer.eos_token
    ends_turns = eos in _TURN_TOKENS or (tokenizer.chat_template and eos in Template(tokenizer).stops)
    if not asked and ends_turns and eos not in _DOCUMENT_TOKENS:
        asked = next((token for token in _DOCUMENT_TOKENS if token in vocabulary), "")
    return vocabulary[asked] if asked else int(tokenizer.eos_token_id)
