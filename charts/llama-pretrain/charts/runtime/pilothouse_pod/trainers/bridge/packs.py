"""Training on the examples that our data stage packed."""

import os
from pathlib import Path
from typing import Any

from pilothouse_pod.formats import prepared
from pilothouse_pod.trainers.bridge import squad


def replace_dataset(config: Any, folder: str) -> None:
    """Run it on SQuAD's configuration, whose loader and packing settings stay."""
    dataset, packing = config.dataset, squad.packing(config.dataset)
    made, held_out = prepared.read(Path(folder)), prepared.packs_file(folder, "validation")
    packing.packed_train_data_path = prepared.packs_file(folder, "training")
    packing.packed_metadata_path = Path(folder, prepared.PACKING)
    settings = {"dataset_root": folder, "do_test": False, "do_validation": os.path.exists(held_out)}
    if settings["do_validation"]:
        packing.packed_val_data_path = held_out
    elif made:
        config.train.eval_iters = config.validation.eval_iters = 0
    if hasattr(dataset, "hf_dataset"):  # from v0.6.0, one class serves both
        sources = ("hf_dataset", "hf_validation_dataset", "hf_output_root", "hf_validation_proportion")
        vars(dataset).update(dict.fromkeys(sources), **settings)
    else:
        from megatron.bridge.training.config import FinetuningDatasetConfig

        kept = {name: getattr(dataset, name) for name in FinetuningDatasetConfig.__dataclass_fields__}
        config.dataset = FinetuningDatasetConfig(**kept | settings)
