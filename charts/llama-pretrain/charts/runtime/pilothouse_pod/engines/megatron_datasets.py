"""Repairs to Megatron Core's datasets for pre-training, which both of NVIDIA's trainers use (Core 0.14 to 0.21)."""

from typing import Any

from pilothouse_pod.engines.blend import USUAL_SURPLUS


def repair_datasets(separator: int | None) -> None:
    from megatron.core.datasets import blended_megatron_dataset_builder as builder
    from megatron.core.datasets import gpt_dataset

    create, masks = gpt_dataset.GPTDataset.__init__, gpt_dataset._get_ltor_masks_and_position_ids
    sizes_of = builder._get_size_per_split_per_dataset

    def create_without_padding(dataset: Any, *arguments: Any, **keywords: Any) -> None:
        """Core hides the tokenizer's padding token from the model. For Qwen's, that is the end of every document."""
        create(dataset, *arguments, **keywords)
        dataset._pad_token_id = -1

    def masks_by_separator(tokens: Any, eos: int, *more: Any) -> Any:
        return masks(tokens, eos if separator is None else separator, *more)

    def sizes_by_split(weights: list[float], splits: list[int], surplus: float = 0.0) -> list[list[int]]:
        """Only the smallest split gets the whole surplus: in training it would shuffle in data of the next epoch.

        NeMo has no setting for it, so each split has at least a sample to spare for each file.
        """
        if not surplus:
            return list(sizes_of(weights, splits))
        spare = max(len(weights), (surplus - USUAL_SURPLUS) * min(filter(None, splits), default=0))
        columns = [sizes_of(weights, [size], USUAL_SURPLUS + spare / max(size, 1)) for size in splits]
        return [[column[n][0] for column in columns] for n in range(len(weights))]

    gpt_dataset.GPTDataset.__init__ = create_without_padding
    gpt_dataset._get_ltor_masks_and_position_ids = masks_by_separator
    builder._get_size_per_split_per_dataset = sizes_by_split
