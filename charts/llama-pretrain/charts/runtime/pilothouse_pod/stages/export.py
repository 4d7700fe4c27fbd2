"""The export stage: chooses a checkpoint, converts it in a draft folder, checks that, and moves it into place."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pilothouse_pod.checkpoints import adapter_base, import_versions, lineage, readers, resume, resume_point
from pilothouse_pod.checkpoints.store import CheckpointStore, newest_of_megatron
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.engines.hf_folder import write_json
from pilothouse_pod.engines.hf_losses import score
from pilothouse_pod.engines.stage_commands import base_name, export_draft, stage_command, tokenizer, weights_folder
from pilothouse_pod.records import exit_codes, holds, jsonform
from pilothouse_pod.records.checkpoint_files import METADATA, Condition
from pilothouse_pod.records.checkpoint_records import Ledger
from pilothouse_pod.records.export_record import (
    RECORD,
    TOKEN_IDS,
    UNEXPRESSED,
    Averaged,
    ExportRecord,
    TokenIds,
    reject,
)
from pilothouse_pod.records.lineage import AVERAGE, RECORDED, RUN, Lineage
from pilothouse_pod.records.listing_digest import folder_digest, listing_digest
from pilothouse_pod.records.log_lines import say, say_made, say_skipped
from pilothouse_pod.records.proof import read_proof
from pilothouse_pod.spec.engines import convention_of
from pilothouse_pod.spec.run import WEIGHTS, Run
from pilothouse_pod.stages.export_average import check_average, why_not
from pilothouse_pod.stages.export_check import ExportDiffersError, as_check, judge, score_adapter
from pilothouse_pod.stages.model_card import CARD, model_card
from pilothouse_pod.stages.preparation import run_program

_GENERATION = "generation_config.json"
_MODEL_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_CONFIGS = (_MODEL_CONFIG, _ADAPTER_CONFIG)  # a folder with neither cannot be loaded


class _Refused(Exception):
    pass


class _Chosen(NamedTuple):
    step: int
    path: Path
    digest: str  # tells it from another save of that step


def run_export(run: Run, overrides: Sequence[str], facts: PodFacts) -> int:
    status = _export(run, overrides, facts)
    if status in (0, exit_codes.FATAL):  # there will be no restart
        for folder, hold in holds.for_average(run):
            with contextlib.suppress(OSError):
                holds.release(readers.records_of(Path(folder, "any")), hold)
    return status


def _export(run: Run, overrides: Sequence[str], facts: PodFacts) -> int:
    folder, store = Path(run.export.folder), resume_point.store_of(run)
    with contextlib.ExitStack() as marks:
        chosen = []
        try:
            for entry in run.export.average or [""]:
                chosen.append(_choose_entry(run, entry) if entry else _choose_checkpoint(run, store, run.export.step))
                marks.enter_context(readers.reading(chosen[-1].path))
            ledger = adapter_base.pinned(store, store.ledger(), run)
            earlier = _record_in(folder)
            if run.export.average:
                _require_averageable(folder, earlier, chosen)
        except (_Refused, ValueError) as error:
            return exit_codes.refuse(str(error))
        first, *others = (str(each.path) for each in chosen)
        facts = replace(facts, exported=first, averaged_with=tuple(others), base=adapter_base.base_of(run, ledger))
        tokenizer_arguments = _tokenizer_arguments(run, ledger, max(each.step for each in chosen))
        base = base_name(run, facts) if run.trains_adapter else ""
        inputs = _digest_of_inputs(run, base, tokenizer_arguments)
        digest = " ".join(each.digest for each in chosen)
        if earlier and (earlier.checkpoint, earlier.inputs) == (digest, inputs) and _is_intact(folder, earlier):
            say_skipped("export", folder)
            return 0
        if facts.base:
            marks.enter_context(readers.reading(Path(facts.base)))
        record = replace(_new_record(run, ledger, chosen), checkpoint=digest, base=base, inputs=inputs)
        phases = run.phase.names_now or run.phase.names
        if earlier and earlier.phase in phases and record.key in {each.key for each in earlier.parents}:
            say(f"warning: {folder} is left as it is, since it holds {earlier.run}, which went on from this phase")
            return 0
        return _write(run, overrides, facts, tokenizer_arguments, record, earlier)


def finished_export(run: Run, step: int) -> Path | None:
    """The run's own export, if that is a whole model from this very save."""
    folder = Path(run.export.folder)
    with contextlib.suppress(_Refused, OSError, ValueError):
        record = _record_in(folder) if run.export.folder and (folder / _MODEL_CONFIG).exists() else None
        if record and step and record.step == step and _is_intact(folder, record):
            is_same = record.checkpoint == _choose_checkpoint(run, resume_point.store_of(run), step).digest
            return folder if is_same else None
    return None


def _require_averageable(folder: Path, earlier: ExportRecord | None, chosen: Sequence[_Chosen]) -> None:
    if earlier and not earlier.averaged:
        raise _Refused(f"{folder} holds the export of step {earlier.step}; give the average a folder of its own")
    if reason := why_not([each.path for each in chosen]):
        raise _Refused(reason)


def _new_record(run: Run, ledger: Ledger, chosen: Sequence[_Chosen]) -> ExportRecord:
    name = ledger.name or run.name  # a release that only exports has another
    found = [lineage.of_checkpoint(run, each.path) if each.step else lineage.of_start(run) for each in chosen]
    if len(found) == 1 and chosen[0].step:
        return replace(ExportRecord(**found[0].fields_of(Lineage)), kind=RUN, run=name)
    own = Lineage(id=os.urandom(6).hex(), run=name, counted=RECORDED, task=run.task).with_parents(found)
    record = ExportRecord(**own.at(max(each.step for each in chosen)).fields_of(Lineage))
    averaged = tuple(
        Averaged(run=one.run, step=each.step, location=lineage.located(run, str(each.path)))
        for one, each in zip(found, chosen, strict=True)
    )
    return replace(record, kind=AVERAGE, averaged=averaged) if run.export.average else record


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
    say(f"stage export writes {folder} from {', '.join((facts.exported, *facts.averaged_with))}")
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
        run = replace(run, export=replace(run.export, merge=True))
    if status := _run(*stage_command(run, "export", overrides, facts).argv):
        if status == exit_codes.FATAL:  # no restart will clear it away
            shutil.rmtree(draft)
        return status
    if not _is_whole(draft):
        say(f"stage export failed: its program exited with 0 but wrote no whole model to {draft}")
        return exit_codes.FAULT
    if ids:
        _write_token_ids(draft, ids, generation)
    _keep_longest_context(draft, record)
    try:
        record = _checked(run, overrides, facts, replace(record, merged=run.export.merge))
    except ExportDiffersError as error:
        shutil.rmtree(draft)
        other = "average other checkpoints" if record.averaged else "export another --step"
        return reject(f"{error}; {other}, or set checks.export=false to publish this one all the same")
    (draft / UNEXPRESSED).unlink(missing_ok=True)
    is_adapter = (draft / _ADAPTER_CONFIG).exists()
    (draft / CARD).write_text(model_card(record, adapter=is_adapter), "utf-8")
    record = replace(record, files={path.name: path.stat().st_size for path in sorted(draft.iterdir())})
    _publish(draft, folder, record, earlier)
    what = f"{'an adapter' if is_adapter else 'a model'} of step {record.step}"
    what = f"the average of {len(record.averaged)} checkpoints" if record.averaged else what
    say_made(f"{what}, {sum(record.files.values()) / 1e9:.3g} GB, in {run.artifacts.locate(str(folder))}")
    return 0


def _run(*argv: str) -> int:
    return run_program("export", [sys.executable, *argv], dict(os.environ))


def _checked(run: Run, overrides: Sequence[str], facts: PodFacts, record: ExportRecord) -> ExportRecord:
    draft, proof = Path(export_draft(run)), read_proof(Path(facts.exported))

    def convert(checkpoint: Path) -> Path | None:
        inside = replace(run, export=replace(run.export, folder=str(draft / "base")))
        out = Path(export_draft(inside))
        out.mkdir()
        alone = replace(facts, exported=str(checkpoint), averaged_with=())
        argv = stage_command(inside, "export", overrides, alone).argv
        status = subprocess.run([sys.executable, *argv], capture_output=True).returncode
        if status == -signal.SIGTERM:
            sys.exit(exit_codes.INTERRUPTED)
        if status:
            shutil.rmtree(out)
        return None if status else out

    if run.check_export and record.averaged:
        return check_average(draft, record, [*map(Path, (facts.exported, *facts.averaged_with))], convert)
    if not run.check_export or not proof:
        why = "its checkpoint holds no losses to compare with" if run.check_export else "checks.export is false"
        say(f"warning: the export is not checked, as {why}")
        return record
    say("transformers scores the export")
    if (draft / _ADAPTER_CONFIG).exists():
        scores = score_adapter(draft, proof, record.base, lambda: convert(Path(weights_folder(run, facts))))
    else:
        scores = score(draft, tokens=proof.tokens)
    return replace(record, **vars(as_check(judge(draft, proof, scores))))


def _choose_entry(run: Run, entry: str) -> _Chosen:
    """A step, a checkpoint, or a folder of them."""
    if entry.isdecimal():
        return _choose_checkpoint(run, resume_point.store_of(run), int(entry))
    path = Path(entry)
    step = convention_of(run).step_of(path.name)
    if not path.parent.is_dir():
        raise _Refused(f"the pod has no {path.parent}; correct training.export.average, or mount its volume")
    if step == 0:
        raise _Refused(f"{path} is an import; write 0 for the weights that this run began with")
    return _choose_checkpoint(run, resume_point.store_of(run, str(path.parent if step else path)), step)


def _choose_checkpoint(run: Run, store: CheckpointStore, step: int | None) -> _Chosen:
    if step == 0:
        _require_start_at_0(run, store)
        weights = "" if run.trains_adapter else weights_folder(run) + import_versions.version_of(run)
        if not os.path.isdir(weights):
            raise _Refused("step 0 is the imported weights of SFT or continued pre-training; choose a later step")
        return _Chosen(0, newest_of_megatron(Path(weights)), weights)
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
    return _Chosen(chosen.step, chosen.path, f"{chosen.digest()[:16]}-{index.stat().st_mtime_ns}")


def _require_start_at_0(run: Run, store: CheckpointStore) -> None:
    """Step 0 is the import or `pretrained`, which need not be what the run began with."""
    own = lineage.of_checkpoint(run, store.at(0).path)
    start = next((each for each in own.parents if each.key in own.made_from), None)
    if not start:
        return
    if own.inherited == WEIGHTS:
        has_moved_on = start.kind == RUN and run.checkpoint.pretrained and lineage.of_start(run).step != start.step
        if not has_moved_on:
            return
    elif not (run.export.average or store.ledger().origin.step):  # with a plain loadFrom, it asks for the import
        return
    raise _Refused(
        f"the run began on step {start.step} of {start.location}, so it has no step 0; "
        f"give --average that folder with @{start.step}, or export that run with --step {start.step}"
    )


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
        write_json(draft / name, content)


def _keep_longest_context(draft: Path, record: ExportRecord) -> None:
    """Tuning on shorter sequences does not undo a parent's long context. Scaled RoPE computes with the number."""
    periods = [period for each in (record, *record.parents) for period in each.periods]
    lengths = (period.settings.get("sequenceLength", "") for period in periods)
    longest = max(map(int, filter(str.isdecimal, lengths)), default=0)
    config = _json_in(draft / _MODEL_CONFIG)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    is_plain = rope.get("rope_type", rope.get("type", "default")) in ("default", "llama3")
    if is_plain and 0 < (config.get("max_position_embeddings") or 0) < longest:
        write_json(draft / _MODEL_CONFIG, config | {"max_position_embeddings": longest})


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
        label = "average" if earlier.averaged else f"step-{earlier.step}"
        if earlier.phase and earlier.phase != record.phase:
            label = f"{earlier.phase}-{label}"
        names = (f"{folder}-{label}{'~' * n}" for n in range(1000))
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
