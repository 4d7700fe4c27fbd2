"""A real model that is small enough to train in a test, and what transformers makes of an export."""

import json
import shutil

import pytest

from support import ROOT

LAYERS, TOKENS = 2, 4096
_EXAMPLES = (ROOT / "examples/chat.jsonl").read_text().splitlines(keepends=True)
SEEN, UNSEEN = "".join(_EXAMPLES[:-12]), [json.loads(line)["messages"] for line in _EXAMPLES[-12:]]


def write_model(folder):
    """SmolLM2, cut to its first layers and its first tokens, as the embedding is most of a step's work."""
    from safetensors.torch import load_file, save_file

    source = ROOT / ".tools/smollm2"
    if not (source / ".complete").exists():
        pytest.fail(f"{source} is missing; `make test` installs it")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(".*", "*.safetensors"))
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": LAYERS, "vocab_size": TOKENS}))
    weights = load_file(source / "model.safetensors")
    kept = {name: each for name, each in weights.items() if ".layers." not in name or int(name.split(".")[2]) < LAYERS}
    kept["model.embed_tokens.weight"] = kept["model.embed_tokens.weight"][:TOKENS]
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})
    cut = json.loads((source / "tokenizer.json").read_text())
    vocabulary = {token: number for token, number in cut["model"]["vocab"].items() if number < TOKENS}
    merges = [pair for pair in cut["model"]["merges"] if pair.replace(" ", "") in vocabulary]
    cut["model"].update(vocab=vocabulary, merges=merges)
    (folder / "tokenizer.json").write_text(json.dumps(cut))
    return folder


def random_model(folder, config, tokenizer):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    shutil.copytree(tokenizer, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    built = AutoConfig.for_model(**json.loads(json.dumps(config)), initializer_range=0.1)
    AutoModelForCausalLM.from_config(built, dtype=torch.bfloat16).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


class Loaded:
    """From nothing but its folder, as a server would load it."""

    def __init__(self, folder):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        torch.set_num_threads(1)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        if (folder / "adapter_config.json").exists():
            from peft import AutoPeftModelForCausalLM

            self.model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        else:
            self.model, found = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
            assert not any(found.values()), found
        self.model.requires_grad_(False)

    def logits(self, text="The Gannet is ready to leave berth 9."):
        return self.model(**self.tokenizer(text, return_tensors="pt")).logits

    def continues(self, text):
        """Until it stops by itself, or for 30 tokens."""
        given = self.tokenizer(text, return_tensors="pt")
        tokens = self.model.generate(**given, max_new_tokens=30, do_sample=False)[0]
        return self.tokenizer.decode(tokens[given.input_ids.shape[1] :]).lstrip()

    def loss(self, pairs):
        """The mean over the tokens that follow each prompt."""
        import torch

        total = count = 0
        for prompt, whole in pairs:
            start, tokens = len(self.tokenizer(prompt).input_ids), torch.tensor([self.tokenizer(whole).input_ids])
            start = max(start, 1)
            logits = self.model(input_ids=tokens).logits[0, start - 1 : -1]
            total += torch.nn.functional.cross_entropy(logits, tokens[0, start:], reduction="sum").item()
            count += len(logits)
        return total / count

    def chat_loss(self, conversations=UNSEEN):
        def text(messages, **options):
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

        return self.loss((text(each[:-1], add_generation_prompt=True), text(each).rstrip()) for each in conversations)


def harbour_text(numbers):
    return [f"The harbour has {n} boats today, and berth {n % 7} is clear." for n in numbers]


def write_text(path, numbers=range(200)):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in harbour_text(numbers)))
    return path
