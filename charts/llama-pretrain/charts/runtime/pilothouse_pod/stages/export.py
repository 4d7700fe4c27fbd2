"""The export stage: chooses a checkpoint, converts it in a draft folder, checks that, and moves it into place."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pilothouse_pod.checkpoints import adapter_base, import_versions, readers, resume, resume_point
from pilothouse_pod.checkpoints.store import newest_of_megatron
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.engines.hf_losses import score
from pilothouse_pod.engines.stage_commands import base_name, export_draft, stage_command, tokenizer, weights_folder
from pilothouse_pod.records import exit_codes, jsonform
from pilothouse_pod.records.checkpoint_files import METADATA, Condition
from pilothouse_pod.records.checkpoint_records import Ledger
from pilothouse_pod.records.export_record import RECORD, TOKEN_IDS, UNEXPRESSED, ExportRecord, TokenIds, reject
from pilothouse_pod.records.listing_digest import folder_digest, listing_digest
from pilothouse_pod.records.log_lines import say, say_made, say_skipped
from pilothouse_pod.records.proof import LossComparison, read_proof
from pilothouse_pod.spec.run import Run
from pilothouse_pod.stages.export_check import ExportDiffersError, judge, score_adapter
from pilothouse_pod.stages.preparation import run_program

_GENERATION = "generation_config.json"
_MODEL_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_CONFIGS = (_MODEL_CONFIG, _ADAPTER_CONFIG)  # a folder with neither cannot be loaded


class _Refused(Exception):
    pass


def run_export(run: Run, overrides: Sequence[str], facts: PodFacts) -> int:
    folder, store = Path(run.export.folder), resume_point.store_of(run)
    try:
        step, checkpoint, digest = _choose_checkpoint(run)
        ledger = adapter_base.pinned(store, store.ledger(), run)
        earlier = _record_in(folder)
    except (_Refused, ValueError) as error:
        return exit_codes.refuse(str(error))
    facts = dataclasses.replace(facts, exported=str(checkpoint), base=adapter_base.base_of(run, ledger))
    tokenizer_arguments = _tokenizer_arguments(run, ledger, step)
    base = base_name(run, facts) if run.trains_adapter else ""
    inputs = _digest_of_inputs(run, base, tokenizer_arguments)
    if earlier and (earlier.checkpoint, earlier.inputs) == (digest, inputs) and _is_intact(folder, earlier):
        say_skipped("export", folder)
        return 0
    record = ExportRecord(run=run.name, step=step, checkpoint=digest, base=base, inputs=inputs)
    with readers.reading(checkpoint), readers.reading(Path(facts.base or checkpoint)):
        return _write(run, overrides, facts, tokenizer_arguments, record, earlier)


def _write(
    run: Run,
    overrides: Sequence[str],
    facts: PodFacts,
    tokenizer_arguments: list[str],
    record: ExportRecord,
    earlier: ExportRecord | None,
) -> int:
    """`record` says what is to be exported, and is completed here."""
    folder, draft = Path(run.export.folder), Path(export_draft(run))
    say(f"stage export writes {folder} from {facts.exported}")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    if not tokenizer_arguments:
        say("warning: the export has no tokenizer, as training.data.tokenizer names none")
    elif status := _run("-m", "pilothouse_pod.engines.hf_folder", *tokenizer_arguments, str(draft)):
        return status
    ids = _take_token_ids(draft)
    generation = _json_in(draft / _GENERATION)  # read now, since a converter may overwrite it
    if reason := _why_merge(run, ids):
        say(f"the adapter is merged into its base, as {reason}; training.export.merge=false keeps it apart")
        run = dataclasses.replace(run, export=dataclasses.replace(run.export, merge=True))
    if status := _run(*stage_command(run, "export", overrides, facts).argv):
        return status
    if not _is_whole(draft):
        say(f"stage export failed: its program exited with 0 but wrote no whole model to {draft}")
        return exit_codes.FAULT
    if ids:
        _write_token_ids(draft, ids, generation)
    try:
        compared = _check(run, overrides, facts, record.base)
    except ExportDiffersError as error:
        shutil.rmtree(draft)
        return reject(f"{error}; export another --step, or set checks.export=false to publish this one all the same")
    (draft / UNEXPRESSED).unlink(missing_ok=True)
    record = dataclasses.replace(
        record,
        merged=run.export.merge,
        files={path.name: path.stat().st_size for path in sorted(draft.iterdir())},
        trainer_loss=_finite(compared.expected) if compared else None,
        export_loss=_finite(compared.found) if compared else None,
        agreement=compared.agreement.value if compared else "",
    )
    _publish(draft, folder, record, earlier)
    kind = "an adapter" if (folder / _ADAPTER_CONFIG).exists() else "a model"
    size = sum(record.files.values())
    say_made(f"{kind} of step {record.step}, {size / 1e9:.3g} GB, in {run.artifacts.locate(str(folder))}")
    return 0


def _run(*argv: str) -> int:
    return run_program("export", [sys.executable, *argv], dict(os.environ))


def _check(run: Run, overrides: Sequence[str], facts: PodFacts, base: str) -> LossComparison | None:
    draft, checkpoint = Path(export_draft(run)), Path(facts.exported)
    proof = read_proof(checkpoint)
    if not run.check_export or not proof:
        why = "its checkpoint holds no losses to compare with" if run.check_export else "checks.export is false"
        say(f"warning: the export is not checked, as {why}")
        return None

    def convert_base() -> Path | None:
        of_base = dataclasses.replace(run, export=dataclasses.replace(run.export, folder=str(draft / "base")))
        weights = dataclasses.replace(facts, exported=weights_folder(run, facts))
        out = Path(export_draft(of_base))
        out.mkdir()
        argv = stage_command(of_base, "export", overrides, weights).argv
        if subprocess.run([sys.executable, *argv], capture_output=True).returncode:
            shutil.rmtree(out)
            return None
        return out

    say("transformers scores the export")
    if (draft / _ADAPTER_CONFIG).exists():
        return judge(draft, proof, score_adapter(draft, checkpoint, base, convert_base))
    return judge(draft, proof, score(draft, checkpoint=checkpoint))


def _finite(loss: float) -> float | None:
    """JSON has no NaN."""
    return loss if math.isfinite(loss) else None


def _choose_checkpoint(run: Run) -> tuple[int, Path, str]:
    """The step to export, its folder, and a digest that tells it from another save of that step."""
    store, step = resume_point.store_of(run), run.export.step
    if step == 0:
        weights = "" if run.trains_adapter else weights_folder(run) + import_versions.version_of(run)
        if not os.path.isdir(weights):
            raise _Refused("step 0 is the imported weights of SFT or continued pre-training; choose a later step")
        return 0, newest_of_megatron(Path(weights)), weights
    if step:
        if reason := resume.no_such_step(store, step, foreign=True):
            raise _Refused(reason)
        found = [each for each in store.stored() if each.step == step]
    else:
        found = list(store.stored())
    chosen = next((each for each in reversed(found) if step or each.sound), None)
    if not chosen:
        raise _Refused(f"{store.folder} holds no complete checkpoint to export; wait for the run's first save")
    way_out = f"to export step {chosen.step} all the same, use `pilothouse export --step {chosen.step}`"
    for later in found[found.index(chosen) + 1 :]:
        save = store.save(later.step)
        if later.finding.condition is Condition.DAMAGED or (save and save.sizes):
            raise _Refused(f"the newest checkpoint, {later.path}, is damaged ({later.finding.flaw}); {way_out}")
    if not step and run.training_stage.trains and run.check_early_stop and chosen.step < run.steps:
        raise _Refused(f"{store.folder} has no complete checkpoint of the last step, {run.steps}; {way_out}")
    index = chosen.path / chosen.convention.inner / METADATA
    return chosen.step, chosen.path, f"{chosen.digest()[:16]}-{index.stat().st_mtime_ns}"


def _tokenizer_arguments(run: Run, ledger: Ledger, step: int) -> list[str]:
    """The arguments of engines/hf_folder.py. A release that only exports learns of the run's data from the ledger.

    They are part of the digest in the export's record, so changing one makes every stored export look out of date.
    """
    source = run.data.tokenizer
    if not source and run.task != "pretrain":
        source = tokenizer(run)
    arguments = ["--code"] if run.trust_remote_code else []
    if step and run.task == "pretrain":
        separator = run.data.separator or ledger.settings.get("data.separator", "")
        arguments += ["--taught=documents", f"--separator={separator}"]
    elif step and (run.data.chat or "data.chat" in ledger.settings):
        arguments.append("--taught=chat")
    if run.trains_adapter and run.finetune.source and not run.checkpoint.pretrained:
        arguments.append(f"--base={run.finetune.source}")
    return [*arguments, source] if source else []


def _digest_of_inputs(run: Run, base: str, tokenizer_arguments: list[str]) -> str:
    model = run.model and (run.model.config or run.model.name)
    merge = run.export.merge if "export.merge" in run.asked or run.export.merge else None
    return listing_digest((), tokenizer_arguments, folder_digest(tokenizer(run)), model, merge, base)


def _why_merge(run: Run, ids: TokenIds | None) -> str:
    if not run.trains_adapter or run.export.merge or "export.merge" in run.asked:
        return ""
    if run.checkpoint.pretrained:
        return "PEFT cannot load a checkpoint as that base"
    if run.rope.base or run.rope.yarn_factor:
        return "PEFT would take the RoPE of the base"
    if ids and not ids.base_stops:
        return "PEFT would not stop at the token that ends its answers"
    return ""


def _take_token_ids(draft: Path) -> TokenIds | None:
    found = _json_in(draft / TOKEN_IDS)
    (draft / TOKEN_IDS).unlink(missing_ok=True)
    return jsonform.load(TokenIds, found) if found else None


def _write_token_ids(draft: Path, ids: TokenIds, generation: dict[str, Any]) -> None:
    named = {"bos_token_id": ids.bos, "eos_token_id": ids.stops[0] if len(ids.stops) == 1 else list(ids.stops)}
    generation = {key: value for key, value in generation.items() if key != "_from_model_config"}
    settings = {_GENERATION: generation | named | {"pad_token_id": ids.pad}}
    if (draft / _MODEL_CONFIG).exists():
        config = _json_in(draft / _MODEL_CONFIG)
        # transformers never trains the embedding of a config's padding token, so none is added.
        padding = {} if config.get("pad_token_id") is None else {"pad_token_id": ids.pad}
        settings[_MODEL_CONFIG] = config | named | padding
    for name, content in settings.items():
        (draft / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _json_in(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _record_in(folder: Path) -> ExportRecord | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return jsonform.load(ExportRecord, json.loads((folder / RECORD).read_bytes()))
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise _Refused(f"{folder} holds files that no export wrote; choose another training.export.folder")
    return None


def _has_a_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIGS) and any(folder.glob("*.safetensors"))


def _is_whole(draft: Path) -> bool:
    shards = _json_in(draft / "model.safetensors.index.json").get("weight_map", {}).values()
    return _has_a_model(draft) and all((draft / name).is_file() for name in set(shards))


def _is_intact(folder: Path, record: ExportRecord) -> bool:
    """Whether every recorded file is there. The user may edit settings, so only the weights' sizes are compared."""
    for name, size in record.files.items():
        path = folder / name
        if not path.exists() or (name.endswith(".safetensors") and path.stat().st_size != size):
            return False
    return bool(record.files)


def _publish(draft: Path, folder: Path, record: ExportRecord, earlier: ExportRecord | None) -> None:
    (draft / RECORD).write_bytes(jsonform.dump(record))
    for path in draft.glob("*.safetensors"):  # safetensors makes them private, and a server runs as another user
        with contextlib.suppress(OSError):
            shutil.copymode(draft / RECORD, path)
    if earlier and _has_a_model(folder):
        names = (f"{folder}-step-{earlier.step}{'~' * n}" for n in range(1000))
        aside = Path(next(name for name in names if not os.path.exists(name)))
        _move(folder, aside)
        say(f"the earlier export is now {aside}")
    shutil.rmtree(folder, ignore_errors=True)
    _move(draft, folder)


def _move(source: Path, target: Path) -> None:
    with contextlib.suppress(OSError):
        source.rename(target)
        return
    # A bucket without a hierarchical namespace cannot rename a folder, so the files move one by one. The record is in
    # both folders and the configs in neither, so a move cut short leaves two folders that are ours and do not load.
    target.mkdir(exist_ok=True)
    shutil.copyfile(source / RECORD, target / RECORD)
    configs = [name for name in _CONFIGS if (source / name).exists()]
    for name in configs:
        (source / name).rename(target / f"{name}.part")
    for path in list(source.iterdir()):
        if path.name != RECORD:
            path.rename(target / path.name)
    for name in configs:
        (target / f"{name}.part").rename(target / name)
    shutil.rmtree(source, ignore_errors=True)
