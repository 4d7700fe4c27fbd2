"""`real_datasets.py FOLDER` builds Megatron's own datasets from the blend in FOLDER/case.json, with our repairs."""

import json
import sys
import types
from pathlib import Path

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import get_blend_from_list

from pilothouse_pod.engines.megatron_datasets import repair_datasets

folder = Path(sys.argv[1])
case = json.loads((folder / "case.json").read_text())
tokenizer = types.SimpleNamespace(
    vocab_size=99, eod=2, pad=case["separator"], unique_identifiers={}, special_tokens_dict={}
)


def build(surplus):
    switches = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "create_attention_mask"), False)
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=case["length"],
        blend=get_blend_from_list(case["paths"]),
        split=case["split"],
        tokenizer=tokenizer,
        path_to_cache=str(folder / "index"),
        mid_level_dataset_surplus=surplus,
        eod_mask_loss=True,
        **switches,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, case["sizes"], lambda: True, config).build()[0]


try:
    unrepaired = len(build(0.005))
except IndexError as error:
    unrepaired = str(error)
repair_datasets(case["separator"])
training = build(case["surplus"])
spare = max(
    part.num_samples / (weight * case["sizes"][0])
    for part, weight in zip(training.datasets, training.weights, strict=True)
)
sample = {name: training[0][name].tolist() for name in ("tokens", "loss_mask")}
print(json.dumps({"unrepaired": unrepaired, "samples": len(training), "spare": spare, **sample}))
