"""SQuAD's dataset configuration, which the data stage and training must agree on. v0.6.0 renamed most of its fields."""

from typing import Any


def packing(dataset: Any) -> Any:
    """None for a dataset that is not packed."""
    return getattr(dataset, "offline_packing_specs", None) or getattr(dataset, "packed_sequence_specs", None)


def from_library(folder: str, length: int, padding: int) -> Any:
    from megatron.bridge.recipes.common import default_squad_config

    dataset = default_squad_config(seq_length=length, pad_seq_to_mult=padding)
    setattr(dataset, "hf_output_root" if hasattr(dataset, "hf_output_root") else "dataset_root", folder)
    return dataset


def hold_out(dataset: Any) -> None:
    """v0.5's script packs nothing for validation. Taking it from SQuAD's development set keeps the training packs."""
    # By default every core gets a worker, and together they overflow /dev/shm.
    packing(dataset).num_tokenizer_workers = 1
    if getattr(dataset, "val_proportion", True) is None:
        dataset.val_proportion, dataset.split_val_from_train, dataset.do_test = 0.9, False, False
