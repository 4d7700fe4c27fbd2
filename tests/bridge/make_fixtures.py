"""`make_fixtures.py FOLDER` runs beside Megatron-Bridge, and writes data for the model in FOLDER/model.

rajpurkar/squad/ has made-up examples in SQuAD's form, and each .bin/.idx pair is written by Megatron's own builder.
"""

import json
import sys
from pathlib import Path

import numpy
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from tokenizers import Tokenizer

folder = Path(sys.argv[1])
model = folder / "model"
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

tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
for name, count in (("boats", 12), ("barges", 20), ("ferries", 4)):
    builder = IndexedDatasetBuilder(str(folder / f"{name}.bin"), dtype=numpy.uint16)
    for n in range(count):
        builder.add_item(torch.tensor([*tokenizer.encode(f"The harbour has {n} {name} today.").ids, 2]))
        builder.end_document()
    builder.finalize(str(folder / f"{name}.idx"))
