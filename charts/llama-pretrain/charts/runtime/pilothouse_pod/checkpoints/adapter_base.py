"""Pinning the base checkpoint of a LoRA adapter, the reference of DPO, and the import that any run starts from.

training.checkpoint.pretrained may be the folder of a run that is still saving, so its newest checkpoint can change.
"""

from dataclasses import replace
from pathlib import Path

from pilothouse_pod.checkpoints import import_versions
from pilothouse_pod.checkpoints.store import CheckpointStore, Stored, newest_of_megatron
from pilothouse_pod.engines.stage_commands import weights_folder
from pilothouse_pod.records.checkpoint_files import METADATA
from pilothouse_pod.records.checkpoint_records import Ledger
from pilothouse_pod.spec.engines import convention_of
from pilothouse_pod.spec.run import Run


class OtherBaseError(ValueError):
    pass


def base_of(run: Run, ledger: Ledger) -> str:
    """The path of the pinned base. Empty if none is pinned, or if `pretrained` is itself a checkpoint."""
    if import_versions.applies(run):
        return weights_folder(run) + (ledger.imported if ledger.name else import_versions.version_of(run))
    if not (_applies(run) and ledger.base) or (Path(run.checkpoint.pretrained) / METADATA).exists():
        return ""
    base = f"{run.checkpoint.pretrained}/{ledger.base}"
    return base if run.trains_adapter or Path(base).is_dir() else ""  # DPO needs its reference only for new pairs


def pinned(store: CheckpointStore, ledger: Ledger, run: Run) -> Ledger:
    """The ledger with the base recorded. Until the adapter's first save, the base is the newest checkpoint."""
    if not _applies(run):
        return replace(ledger, imported=import_versions.version_of(run))
    folder = Path(run.checkpoint.pretrained)
    adapters = [each for each in store.stored() if each.looks_whole]
    if adapters and not run.trains_adapter:
        return ledger
    if adapters and ledger.base:
        base = Path(base_of(run, ledger) or folder)
        if _digest(base) != ledger.base_digest:
            raise OtherBaseError(
                f"the adapter in {store.folder} was trained on {ledger.base}, which training.checkpoint.pretrained="
                f"{folder} no longer holds; restore it, or start over with another training.checkpoint.folder"
            )
        return ledger
    base = newest_of_megatron(folder)
    if adapters and base != folder and _saved_at(base) > _saved_at(adapters[0].path):
        raise OtherBaseError(
            f"{base} is newer than the adapter in {store.folder}, whose base is not recorded; "
            f"name the step that it began on, as in training.checkpoint.pretrained={folder}/iter_N"
        )
    digest = _digest(base)
    return replace(ledger, base=base.name if digest else "", base_digest=digest)


def _applies(run: Run) -> bool:
    """Not to NeMo 2, whose runs always name a single checkpoint."""
    needs_base = run.trains_adapter or run.task == "dpo"
    return needs_base and bool(run.checkpoint.pretrained) and convention_of(run).tracked


def _digest(checkpoint: Path) -> str:
    return Stored(0, checkpoint, CheckpointStore.convention).digest() if (checkpoint / METADATA).is_file() else ""


def _saved_at(checkpoint: Path) -> float:
    return (checkpoint / METADATA).stat().st_mtime if (checkpoint / METADATA).is_file() else 0.0
