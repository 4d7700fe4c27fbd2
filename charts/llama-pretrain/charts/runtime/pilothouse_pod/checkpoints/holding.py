"""Which checkpoints of other runs this one needs, and for how long. Its pod 0 holds them, in every stage."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from pilothouse_pod.checkpoints import adapter_base, readers, resume, scored
from pilothouse_pod.checkpoints.store import CheckpointStore, has_checkpoint, newest_of_megatron
from pilothouse_pod.engines.schedule import other_checkpoint
from pilothouse_pod.records import holds, log_lines
from pilothouse_pod.spec.run import Run


def take(store: CheckpointStore, run: Run, say: Callable[[str], None], *, trains: bool) -> str:
    """Returns what is wrong, if a checkpoint that the run is about to start from is gone."""
    settle(store, run)
    for path, is_base in _sources(store, run):
        is_named = _step_of(store, path) is not None
        path = path if is_named or not trains else newest_of_megatron(path)  # which stays until training chooses one
        step, records = _step_of(store, path), readers.records_of(path)
        # Bridge wants its `pretrained` to exist at every restart, even if it loads nothing from there.
        to_the_end = is_base and (is_named or run.trains_adapter or run.task == "dpo")
        if step is None or not records.names() or not _is_needed(store, run, to_the_end):
            continue
        hold, problem = holds.hold_for(run, step, to_the_end=to_the_end), ""
        try:
            for earlier in holds.holds_in(records, run):
                if not is_named and earlier.to_the_end == to_the_end:
                    holds.release(records, earlier)
            problem = holds.take(records, hold)
        except OSError as error:
            say(f"warning: cannot keep {path} from being pruned: {error}")
            continue
        problem = problem and f"{path} cannot be used: {problem}."
        parent = CheckpointStore(path.parent, store.convention)
        if path == parent.at(step).path and (run.checkpoint.branch or step < (parent.tracked() or 0)):
            problem = problem or resume.no_such_step(parent, step, foreign=True)
        if not problem:
            say(f"{log_lines.HOLDING}{path}")
            continue
        holds.release(records, hold)
        if not has_checkpoint(store.folder):
            return problem
    return ""


def settle(store: CheckpointStore, run: Run, *, exported: bool = False) -> None:
    """Renews the holds that it still needs, and gives up the others."""
    with contextlib.suppress(OSError, ValueError):  # trouble with another run's folder must not stop this one
        for path, _ in _sources(store, run):
            records = readers.records_of(path if _step_of(store, path) is not None else path / "any")
            for hold in holds.holds_in(records, run):
                is_needed = _is_needed(store, run, hold.to_the_end, exported=exported)
                (holds.renew if is_needed else holds.release)(records, hold)


def _sources(store: CheckpointStore, run: Run) -> Iterator[tuple[Path, bool]]:
    """Each is a checkpoint or a folder of them, with whether it is the base of the run's weights."""
    if run.checkpoint.load_from not in ("", run.checkpoint.folder):
        named = Path(run.checkpoint.load_from)  # training.checkpoint.step may be that of a rollback
        yield named if _step_of(store, named) is not None else Path(other_checkpoint(run)), False
    if run.checkpoint.pretrained:
        pinned = has_checkpoint(store.folder) and adapter_base.base_of(run, store.ledger())
        yield Path(pinned or run.checkpoint.pretrained), True


def _step_of(store: CheckpointStore, path: Path) -> int | None:
    set_aside = re.fullmatch(r"step-(\d{1,12})-.*", path.name)
    return int(set_aside[1]) if set_aside else store.convention.step_of(path.name)


def _is_needed(store: CheckpointStore, run: Run, to_the_end: bool, *, exported: bool = False) -> bool:
    """A run's only checkpoint may yet be rejected, unless a resume has proved it. The run then begins again."""
    saves = [save for save in store.saves() if save.sizes]
    last = max(run.steps, int(store.ledger().settings.get("steps", 0)))
    has_finished = bool(saves) and saves[-1].step >= last
    if to_the_end:
        return not (has_finished and (exported or not run.export.folder)) or bool(scored.waiting_steps(run))
    return not (has_finished or len(saves) > 1 or any(save.loss_reproduced for save in saves))
