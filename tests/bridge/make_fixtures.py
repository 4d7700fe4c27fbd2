"""`make_fixtures.py MODEL FOLDER LAYERS TOKENS` runs beside Megatron-Bridge, and writes what its runs read into FOLDER.

model/ is MODEL cut to LAYERS layers and its first TOKENS tokens, as the embedding is most of a step's work.
rajpurkar/squad/ has made-up examples in SQuAD's form, and each .bin/.idx pair is written by Megatron's own builder.
"""

import json
import shutil
import sys
from pathlib import Path

import gpu_imports
import numpy
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

source, folder, layers, tokens = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
model = shutil.copytree(source, folder / "model", ignore=shutil.ignore_patterns(".*", "*.safetensors"))
config = json.loads((source / "config.json").read_text())
(model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers, "vocab_size": tokens}))
weights = load_file(source / "model.safetensors")
kept = {name: weight for name, weight in weights.items() if ".layers." not in name or int(name.split(".")[2]) < layers}
kept["model.embed_tokens.weight"] = kept["model.embed_tokens.weight"][:tokens]
save_file(kept, model / "model.safetensors", metadata={"format": "pt"})
cut = json.loads((source / "tokenizer.json").read_text())
vocabulary = {token: number for token, number in cut["model"]["vocab"].items() if number < tokens}
merges = [pair for pair in cut["model"]["merges"] if pair.replace(" ", "") in vocabulary]
cut["model"].update(vocab=vocabulary, merges=merges)
(model / "tokenizer.json").write_text(json.dumps(cut))

(folder / "rajpurkar/squad").mkdir(parents=True)
for split, numbers in (("train", range(10)), ("validation", range(10, 20))):
    with (folder / f"rajpurkar/squad/{split}.jsonl").open("w") as file:
        for n in numbers:
            example = {
                "id": str(n),
                "title": "Boats",
                "context": f"Boat {n} has {n + 7} crates.",
                "question": "How many?",
            }
            print(json.dumps(example | {"answers": {"text": [f"{n + 7} crates"], "answer_start": [0]}}), file=file)

gpu_imports.install("megatron.core")
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder  # noqa: E402

tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
for name, count in (("boats", 12), ("barges", 20), ("ferries", 4)):
    builder = IndexedDatasetBuilder(str(folder / f"{name}.bin"), dtype=numpy.uint16)
    for n in range(count):
        builder.add_item(torch.tensor([*tokenizer.encode(f"The harbour has {n} {name} today.").ids, 2]))
        builder.end_document()
    builder.finalize(str(folder / f"{name}.idx"))
