"""What the checkpoint that a run starts from says about its settings and its data."""

from pathlib import Path

from pilothouse_pod.checkpoints.resume_point import store_of
from pilothouse_pod.checkpoints.store import has_checkpoint, newest_of_megatron
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.engines.schedule import load_folder
from pilothouse_pod.records import data_order
from pilothouse_pod.records.checkpoint_records import Ledger
from pilothouse_pod.records.data_order import ORDER_FILE, DataOrder
from pilothouse_pod.spec.allocation import Known
from pilothouse_pod.spec.engines import convention_of, engine_of
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.origin import RUN_CONFIG, origin_in
from pilothouse_pod.spec.run import MEGATRON_ORDER, STREAM, WEIGHTS, Run


def loaded_folder(run: Run) -> Path | None:
    """The run's own checkpoint folder, or that of training.checkpoint.loadFrom. None if it starts at step 1."""
    own = run.checkpoint.folder
    folder = load_folder(run, PodFacts(resumes=bool(own) and has_checkpoint(Path(own))))
    return Path(folder) if folder and has_checkpoint(Path(folder)) else None


def settled_folder(run: Run) -> Path | None:
    """The same, but never that of a parent phase, which may still be training."""
    folder = loaded_folder(run)
    return None if run.phase.parent and folder != Path(run.checkpoint.folder) else folder


def ledger_in(run: Run, folder: Path) -> Ledger:
    """`folder` is a run's checkpoint folder, or one checkpoint in it."""
    ledger = store_of(run, str(folder)).ledger()
    return ledger if ledger.settings else store_of(run, str(folder.parent)).ledger()


def known_of(run: Run) -> Known:
    folder = loaded_folder(run) if engine_of(run).checkpoints else None
    if not folder:
        return Known()
    ledger = ledger_in(run, folder)
    if run.checkpoint.load_from in ("", run.checkpoint.folder) or folder == Path(run.checkpoint.folder):
        return Known(settings=ledger.settings, origin=ledger.origin)
    checkpoint = newest_of_megatron(folder)
    step = convention_of(run).step_of(checkpoint.name) or 0
    config = (checkpoint / RUN_CONFIG).read_bytes() if (checkpoint / RUN_CONFIG).is_file() else b""
    origin = origin_in(ledger.settings, ledger.curve, run, step, config)
    return Known(settings=ledger.settings, origin=origin, is_foreign=True)


def order_of(run: Run) -> str:
    """By default a run that began in Megatron's order keeps it. So does a branch from it, unless its data is other."""
    if run.data.order != STREAM or "data.order" in run.asked:
        return run.data.order
    folder = settled_folder(run)
    if not folder or (folder / ORDER_FILE).exists() or any(folder.glob(f"iter_*/{ORDER_FILE}")):
        return STREAM
    if folder == Path(run.checkpoint.folder):
        return MEGATRON_ORDER
    theirs = ledger_in(run, folder).settings
    ours = settings(run)
    is_other = theirs and any(theirs.get(key) != ours.get(key) for key in ("data.raw", "data.paths", "data.chat"))
    return STREAM if is_other else MEGATRON_ORDER


def saved_order(run: Run) -> DataOrder | None:
    """For the data stage, which runs before pod 0 of training has chosen the checkpoint."""
    folder = settled_folder(run)
    if not folder:
        inherits = run.checkpoint.inherit == WEIGHTS and not run.phase.parent
        return data_order.read(newest_of_megatron(Path(run.checkpoint.pretrained))) if inherits else None
    store = store_of(run, str(folder))
    if folder == Path(run.checkpoint.folder) and store.ledger().unmet_request(run.checkpoint):
        return data_order.read(store.at(run.checkpoint.step).path)
    return data_order.read(newest_of_megatron(folder))
