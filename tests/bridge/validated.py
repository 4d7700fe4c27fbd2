"""Validation sets, and what transformers makes of their text."""

import json
import math

import pytest
import torch

from pilothouse_pod.data.raw import draw_of
from support.small_model import Loaded, harbour_text

END = "<|endoftext|>"
# Of many lengths. The last is longer than a sequence.
TEXTS = ["Fog.", "港の灯 🚢 café", *harbour_text(range(5000, 5009)), "Le phare s'éteint à l'aube. 灯台 " * 6]
TALKS = [
    [("Berth?", "Nine, à l'est 港.")],
    [("Tide?", "Low."), ("And later?", "High, at six.")],
    [("Why?", "The pilot is ashore. " * 3)],
]


def messages_of(talk):
    turns = [
        {"role": role, "content": text} for pair in talk for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return [{"role": "system", "content": "Hi."}, *turns]


def write_sets(folder):
    """The value of training.validation.sets."""
    records = {
        "notes": [{"text": each} for each in TEXTS],
        "talks": [{"messages": messages_of(each)} for each in TALKS],
    }
    for name, rows in records.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {name: [str(folder / f"{name}.jsonl")] for name in records}


def held_out(file, share):
    texts = [json.loads(line)["text"] for line in file.read_text().splitlines()]
    return [text for text in texts if draw_of(text) < share * 2**64] or [min(texts, key=draw_of)]


class Reference(Loaded):
    """Each method gives a loss and the bits per byte."""

    def _losses(self, tokens, context):
        """Of each token after the first."""
        found = []
        for first in range(0, len(tokens) - 1, context):
            row = torch.tensor(tokens[first : first + context + 1])
            logits = self.model(input_ids=row[None, :-1]).logits[0]
            found += torch.nn.functional.cross_entropy(logits, row[1:], reduction="none").tolist()
        return found

    def of_texts(self, texts, context=64):
        found = [self._losses(self.tokenizer(END + text + END).input_ids, context) for text in texts]
        return _figures(found, texts)

    def of_talks(self, conversations, context=64):
        found, answers = [], []
        for messages in conversations:
            for n in (n for n, each in enumerate(messages) if each["role"] == "assistant"):
                prompt = self.tokenizer.apply_chat_template(messages[:n], tokenize=False, add_generation_prompt=True)
                whole = self.tokenizer(prompt + messages[n]["content"] + "<|im_end|>").input_ids
                found.append(self._losses(whole, context)[len(self.tokenizer(prompt).input_ids) - 1 :])
                answers.append(messages[n]["content"])
        return _figures(found, answers)

    def of_the_sets(self, context=64):
        return {"notes": self.of_texts(TEXTS, context), "talks": self.of_talks(map(messages_of, TALKS), context)}


def _figures(losses, texts):
    """The last loss of each text is that of the token which ends it."""
    loss = sum(map(sum, losses)) / sum(map(len, losses))
    return loss, sum(sum(each[:-1]) for each in losses) / math.log(2) / sum(len(text.encode()) for text in texts)


def assert_figures(report, step, wanted, rel=0.002):
    found = {
        name: (losses[step], report.bits_per_byte[name][step])
        for name, losses in report.validation_sets.items()
        if step in losses
    }
    assert found == {str(name): pytest.approx(figures, rel=rel) for name, figures in wanted.items()}
