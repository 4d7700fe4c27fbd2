"""What a run reads: its data, its validation data, its tokenizer and the weights that it starts from."""

import re

from pilothouse_pod.records.corpus import prefixes
from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import STREAM, Run, Validation
from pilothouse_pod.spec.validation import usual_batches, usual_interval

_GOES_WITH = {
    "heldOut": ("raw", "paths", "chat"),
    "maskDocuments": ("raw", "paths"),
    "order": ("raw", "paths", "chat"),
    "maxBadRecords": ("raw", "chat"),
    "pods": ("raw", "chat"),
    "separator": ("raw",),
    "textField": ("raw",),
}
_HELD_OUT_OF_TEXT = 0.001
_SET_NAME = re.compile(r"[A-Za-z0-9][-\w]{0,62}", re.ASCII)
_HUB_DATASET = re.compile(r"(?:hf://|https://huggingface\.co/)(?:datasets/)?(.*)")
_HUB_PATH = re.compile(r"(\w[-\w.]*/\w[-\w.]*)(?:/(?:tree|blob)/main)?((?:/(?!\.)[^/]+)*)/?", re.ASCII)
_NOT_MEGATRONS = re.compile(r"(?i)\.(jsonl?|ndjson|parquet|arrow|txt|[ct]sv|npy|gz|zstd?|xz|bz2|zip|tar)$")


def resolve_data(draft: Draft) -> None:
    draft.set_in("data", paths=_blend(draft, "data.paths"), tokenizer=_repository(draft, "data.tokenizer"))
    draft.set_in("phase", tokenizers=tuple(_named(draft, name) for name in draft.run.phase.tokenizers))
    if not engine_of(draft.run).built_in:
        return
    draft.set_in("data", raw=_blend(draft, "data.raw"), chat=_blend(draft, "data.chat"))
    run, data = draft.run, draft.run.data
    for name, kinds in _GOES_WITH.items():
        is_set = draft.given.get(f"data.{name}", False) is not False
        is_for_sets = draft.get("validation.sets") and name in ("maxBadRecords", "separator", "textField")
        if is_set and not is_for_sets and not any(getattr(data, kind) for kind in kinds):
            draft.refuse(f"training.data.{name} goes with training.data.{' or .'.join(kinds)}; unset it")
    if data.held_out > 0.5:
        draft.refuse(f"training.data.heldOut={data.held_out:g} is a share from 0 to 0.5; write 0.05 for 5%")

    has_text = data.paths or data.raw
    if has_text and run.task != "pretrain":
        draft.refuse(
            f"training.data.{'raw' if data.raw else 'paths'} is for pre-training; "
            f"give training.task={run.task} its examples in training.data.chat"
        )
    elif data.chat and run.task == "pretrain":
        draft.refuse(
            "training.data.chat is for fine-tuning; set training.task to sft, lora or dpo, "
            "or give plain text in training.data.raw"
        )
    elif data.paths and data.raw:
        draft.refuse("training.data.raw and training.data.paths cannot be blended; keep one")
    elif run.preset and data.paths and not (data.tokenizer or draft.get("weights")):
        draft.notice(
            "training.data.tokenizer is not set, so the preset's is used, which for most models is a placeholder"
        )
    elif run.preset and data.index_folder and not has_text:
        draft.refuse("training.data.indexFolder is set without training.data.paths; set both or neither")


def resolve_order(draft: Draft) -> None:
    run, data = draft.run, draft.run.data
    by_default = engine_of(run).streams and (run.safe_start or data.mask_documents) and (data.own or data.paths)
    draft.set_in("data", order=draft.get("data.order") or (STREAM if by_default else data.order))
    if data.chat or not (data.raw or data.paths):
        return
    if draft.run.data.order != STREAM:
        for name in ("heldOut", "maskDocuments"):
            if draft.given.get(f"data.{name}", False) is not False and engine_of(run).built_in:
                way_out = "set training.data.order=stream" if engine_of(run).streams else "use the bridge engine"
                draft.refuse(f"training.data.{name} works on text only in a stream; unset it, or {way_out}")
    elif "data.heldOut" not in draft.given:
        draft.set_in("data", held_out=_HELD_OUT_OF_TEXT if run.validation.interval and not run.validation.paths else 0)
    if data.mask_documents and run.micro_batch_size > 1:
        draft.refuse(
            f"training.data.maskDocuments needs one sequence in a forward pass, not {run.micro_batch_size}; "
            "set training.microBatchSize=1"
        )


def resolve_validation(draft: Draft) -> None:
    run, given = draft.run, draft.given
    if not engine_of(run).built_in:
        return
    paths, sets = _blend(draft, "validation.paths"), _sets(draft)
    interval = given.get("validation.interval", usual_interval(run.own_steps))
    batches = given.get("validation.batches", usual_batches(run, interval))
    asked = paths or sets or "validation.interval" in given or "validation.batches" in given
    has_text = run.data.paths or run.data.raw
    by_default = run.mode == "train" and (has_text or run.task != "pretrain")
    if paths and not (interval and batches):
        draft.refuse(
            "training.validation.paths is set, and an interval or batches of 0 turns validation off; unset one of them"
        )
    elif paths and run.preset and not has_text:
        draft.refuse(
            "training.validation.paths goes with training.data.paths or .raw; "
            "mock data and a fine-tune's examples have a held-out part of their own, so unset it"
        )
    elif interval and batches and (asked or by_default):
        draft.set(validation=Validation(interval=interval, batches=batches, paths=paths, sets=sets))
    elif sets:  # they are still prepared, since an upgrade may turn validation on
        draft.set(validation=Validation(sets=sets))
        draft.notice("training.validation.sets are not scored, as an interval or batches of 0 turns validation off")


def _sets(draft: Draft) -> tuple[str, ...]:
    words = []
    for name, _, entry in (word.partition("=") for word in draft.get("validation.sets") or ()):
        path = draft.absolute(entry)
        if not _SET_NAME.fullmatch(name):
            draft.refuse(f'training.validation.sets has the name "{name:.80}"; use up to 63 letters, digits, - and _')
        elif not path.startswith("/"):
            draft.refuse(f'training.validation.sets.{name} has "{entry}"; list absolute paths on a mount')
        words.append(f"{name}={path}")
    return tuple(words)


def resolve_preparation(draft: Draft) -> None:
    """What the import and data stages work from. The chart has decided whether they run, and where they write."""
    run, model = draft.run, draft.run.model
    if not (engine_of(run).built_in and model):
        return
    tunes = run.task != "pretrain"
    if not (tunes or draft.get("weights") or run.data.raw or draft.get("validation.sets")):
        _refuse_stage_settings(draft)
        return
    source = _source(draft)
    # The data must be prepared with the tokenizer of the model that is imported.
    tokenizer = run.data.tokenizer or source or (model.hub_repo if run.data.raw else "")
    draft.set_in("data", tokenizer=tokenizer)
    draft.set_in("finetune", source=source or (model.hub_repo if tunes else ""))
    if draft.get("validation.sets") and not (tokenizer or tunes or run.data.raw):
        draft.refuse("training.validation.sets needs the tokenizer of the data; set training.data.tokenizer")
    elif (tunes or run.data.own or draft.get("validation.sets")) and tokenizer.endswith(".model"):
        draft.refuse(
            f"training.data.tokenizer={tokenizer} is a SentencePiece file, and the data stage needs a Hugging Face "
            "tokenizer; give its folder or name"
        )
    elif (run.data.own or (tunes and run.preset)) and not (tokenizer or model.hub_repo):
        draft.refuse(
            f"the data stage needs a tokenizer, and {model.name} has none; "
            "set training.data.tokenizer to a Hugging Face name or folder"
        )

    sources = prefixes((*run.data.raw, *run.data.paths))
    if source and len(sources) == 1 and draft.allocation.derives and draft.known.settings is None:
        draft.notice(
            f"training goes on from the weights of {source} on one source, so the model may forget what it knew; "
            "blend in 5 to 25% of text like its own, or for a new model set training.weights=random"
        )

    imports, pretrained = draft.allocation.imports, run.checkpoint.pretrained
    if imports and pretrained:
        draft.refuse(
            "training.finetune.import and training.checkpoint.pretrained both give the starting weights; keep one"
        )
    elif draft.get("finetune.train") and (tunes or source) and not (imports or pretrained):
        draft.refuse(
            f"with neither an import nor a checkpoint, training.task={run.task} would start from random weights; "
            "set training.checkpoint.pretrained, or leave training.finetune.import on"
        )
    elif imports and model.config and not source:
        draft.refuse(
            f"training.task={run.task} needs weights to start from, and training.modelConfig has none; "
            "set training.weights to a Hugging Face name or folder"
        )


def _refuse_stage_settings(draft: Draft) -> None:
    if draft.get("finetune.prepared") or draft.run.phase.name:  # a release that only exports, or they are for others
        return
    for key, value in sorted(draft.given.items()):
        if key.startswith("finetune.") and (value or key == "finetune.train"):
            draft.refuse(
                f"training.{key} is for fine-tuning, or goes with training.weights or training.data.raw; "
                "set training.task to sft or lora"
            )


def _source(draft: Draft) -> str:
    key = "weights" if draft.get("weights") else "finetune.source"
    source = _repository(draft, key)
    if source and not re.fullmatch(r"/.*|\w[-\w.]*/\w[-\w.]*", source, re.ASCII):
        draft.refuse(
            f"training.{key}={source} names no model; "
            "write ORG/NAME as on Hugging Face, or the absolute path of its folder on a mount"
        )
    elif "finetune.source" in draft.given and _repository(draft, "finetune.source") != source:
        draft.refuse("training.weights and training.finetune.source name different models; keep training.weights")
    return source


def _repository(draft: Draft, key: str) -> str:
    return _named(draft, draft.get(key) or "")


def _named(draft: Draft, name: str) -> str:
    """As a Hugging Face name, or as an absolute path."""
    name = name.strip().removeprefix("hf://").removeprefix("https://huggingface.co/").removesuffix("/")
    return draft.absolute(name) if name.startswith(".") else name


def _blend(draft: Draft, key: str) -> tuple[str, ...]:
    """A list as Megatron reads it: paths, each after its weight or none."""
    entries = draft.get(key) or ()
    listed = set(entries)
    words, order = [], ""  # the order has a p for each path, and a w for each weight
    for entry in entries:
        if entry.endswith(".idx") and f"{entry.removesuffix('.idx')}.bin" in listed:
            continue  # a folder's listing names both files of a pair
        entry = entry if key.endswith("paths") else _downloaded(draft, entry)
        looks_like_a_number = entry != "." and re.fullmatch("[-+0-9.e]*", entry)
        word = entry if looks_like_a_number else draft.absolute(entry)
        if word.startswith("/"):
            order += "p"
            word = _prefix(draft, key, word) if key.endswith("paths") else word
        elif re.fullmatch(r"[0-9]*\.?[0-9]+", word) and float(word):
            order += "w"
        else:
            draft.refuse(f'training.{key} has "{word}"; each entry is an absolute path on a mount, or a weight above 0')
        words.append(word)
    if len(order) == len(words):
        _check_order(draft, key, words, order)
    return tuple(words)


def _downloaded(draft: Draft, entry: str) -> str:
    """The folder or pattern that a Hub dataset becomes. On a cluster, where no path is relative, ORG/NAME will do."""
    marked = _HUB_DATASET.fullmatch(entry)
    is_bare_name = not draft.allocation.working_folder and entry.count("/") == 1 and not re.search(r"\.\w+$", entry)
    found = _HUB_PATH.fullmatch(marked[1] if marked else entry) if marked or is_bare_name else None
    if not found:
        return entry
    draft.set_in("data", hub=(*draft.run.data.hub, found[1] + found[2]))
    return hub_folder(draft.run, found[1] + found[2])


def hub_folder(run: Run, name: str) -> str:
    return f"{run.finetune.folder}/hub/{name}"


def _prefix(draft: Draft, key: str, path: str) -> str:
    prefix = re.sub(r"\.(bin|idx)$", "", path)
    if _NOT_MEGATRONS.search(path):
        what = "another kind of file"
    elif prefix.endswith("/") or path in draft.allocation.mounts:
        what = "a folder"
    elif "*" in prefix or "?" in prefix:
        what = "a pattern"
    else:
        return prefix
    draft.refuse(
        f"training.{key} has {path}, which is {what} and not the prefix of a .bin and .idx pair; "
        "give text in training.data.raw, or name each pair, such as /data/c4_text_document"
    )
    return prefix


def _check_order(draft: Draft, key: str, words: list[str], order: str) -> None:
    if key == "data.chat" and "w" in order:
        draft.refuse("training.data.chat takes no weights; list only the files")
    elif order and "p" not in order:
        draft.refuse(f"training.{key} has weights and no path; write [WEIGHT, /PATH, ...]")
    elif not re.fullmatch("p*|(wp)+", order):
        draft.refuse(
            f"training.{key}=[{', '.join(words):.200}] has its weights out of order; "
            "put one weight before each path, as in [0.7, /data/a, 0.3, /data/b], or give none"
        )
