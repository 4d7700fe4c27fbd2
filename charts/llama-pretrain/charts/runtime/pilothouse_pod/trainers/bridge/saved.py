"""What a checkpoint says of the run that wrote it, and so which of the faults in `saving.py` it has."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pilothouse_pod.checkpoints.megatron import newest
from pilothouse_pod.trainers.bridge.saving import MARK

HOLDS_GRADIENTS = "holds gradients in place of weights, by a fault of Megatron-Bridge 0.5 in MXFP8"


@dataclass(frozen=True)
class Saved:
    path: Path
    config: dict[str, Any]  # its run_config.yaml

    def get(self, key: str) -> Any:
        section, _, name = key.partition(".")
        return (self.config.get(section) or {}).get(name)

    @property
    def holds_gradients(self) -> bool:
        borrowed = self.get("ddp.reuse_grad_buf_for_mxfp8_param_ag") and self.get("ddp.overlap_param_gather")
        mended = "also_save_hf_checkpoint" in self.config.get("checkpoint", {})  # a setting that came with 0.6.0
        return bool(borrowed and not (mended or self.get("ddp.use_megatron_fsdp") or self._repaired))

    @property
    def interleaved(self) -> int:
        """The size of the blocks in which its experts' gate and up rows alternate, or 0."""
        size = self.get("model.moe_mlp_glu_interleave_size")
        unaffected = self.get("ddp.use_megatron_fsdp") or self.config.get("peft")
        return int(size) if size and not (unaffected or self._repaired) else 0

    @property
    def may_be_shifted(self) -> bool:
        """Whether its optimizer's state may lie under the wrong weights."""
        return bool(self.get("checkpoint.dist_ckpt_optim_fully_reshardable") and not self._repaired)

    @functools.cached_property
    def _repaired(self) -> bool:
        from megatron.core.dist_checkpointing import load_content_metadata

        return MARK in (load_content_metadata(str(self.path)) or {})


def saved_in(folder: str | None) -> Saved | None:
    """The checkpoint that Megatron would load from there, if there is one that says what it holds."""
    if not folder or not (file := newest(Path(folder)) / "run_config.yaml").is_file():
        return None
    return Saved(file.parent, yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
