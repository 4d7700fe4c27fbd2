"""Where the stages around training write, and the command that each one runs. Nothing here touches a disk."""

import dataclasses
import hashlib
import json
import posixpath
import re
from collections.abc import Sequence

from pilothouse_pod.engines.command import Command, PodFacts, commands_of
from pilothouse_pod.spec.engines import engine_of, has_newer_bridge
from pilothouse_pod.spec.run import Model, Run

_SHAPES_THE_DATA = re.compile(r"\+*data\.(seed|tokenizer|dataset_kwargs|packed_sequence_specs)\b")  # nemo2's overrides


def weights_folder(run: Run, facts: PodFacts | None = None) -> str:
    """The weights that training starts from; empty if it starts from random ones."""
    if facts and facts.base:
        return facts.base
    if run.checkpoint.pretrained or (run.task == "pretrain" and not run.finetune.source):
        return run.checkpoint.pretrained
    made_up = engine_of(run).synthetic and not run.finetune.source
    content = shape_words(run) if made_up else [run.finetune.source]
    content += ["0.8"] if has_newer_bridge(run) else []
    return _folder(run, "weights", _model(run).name, [*content, "fsdp"] if run.tuning.fsdp else content)


def base_name(run: Run, facts: PodFacts) -> str:
    """What an adapter names as the model that it was trained on."""
    if run.checkpoint.pretrained:
        return run.artifacts.locate(weights_folder(run, facts))
    return run.finetune.source or _model(run).hub_repo


def data_folder(run: Run) -> str:
    """Where the data stage writes. For the user's own files, it holds a subfolder for each version of them.

    For SQuAD the name depends on the image, because each release of the trainer splits and packs in its own way.
    """
    data = run.data
    content: list[object] = []
    if data.raw:
        content += [data.raw, tokenizer(run), data.text_field, _model(run).vocab]
        return _folder(run, "data", "raw", [*content, data.separator] if data.separator else content)
    if data.chat:
        content += [data.chat, tokenizer(run), _model(run).vocab, padding(run), data.held_out, run.seed]
        return _folder(run, "data", f"{'pairs' if run.task == 'dpo' else 'chat'}-seq{run.sequence_length}", content)
    content += [tokenizer(run), padding(run), run.image, *filter(_SHAPES_THE_DATA.match, run.arguments)]
    if run.config_source != "script":  # which holds out other examples
        content.append(run.config_source)
    if engine_of(run).synthetic:
        content = [_model(run).vocab]
    return _folder(run, "data", f"{_model(run).name}-seq{run.sequence_length}", content)


def sets_file(run: Run) -> str:
    """Where the data stage writes the examples of training.validation.sets."""
    data = run.data
    content = [run.validation.sets, tokenizer(run), other_tokenizers(run), data.text_field, data.separator]
    return _folder(run, "validation", "sets", content) + ".npz"


def export_draft(run: Run) -> str:
    """Where the export is written, before it is moved into place."""
    return f"{run.export.folder}.part"


def tokenizer(run: Run) -> str:
    """The tokenizer of the prepared data, which training must use too."""
    return run.data.tokenizer or _model(run).hub_repo


def other_tokenizers(run: Run) -> list[str]:
    """The Hugging Face tokenizers that other phases name."""
    return [name for name in run.phase.tokenizers if name not in ("", tokenizer(run)) and not name.endswith(".model")]


def with_own_data(run: Run, facts: PodFacts) -> Run:
    """The run, reading what the data stage made of the user's files. A preview gets stand-ins for what is unknown."""
    folder = ""
    steps = run.steps or max(engine_of(run).default_steps, (run.warmup_steps or 0) + 1)
    run = dataclasses.replace(run, steps=steps, data=dataclasses.replace(run.data, order=facts.order or run.data.order))
    if facts.prepared:
        folder = facts.prepared.folder
    elif run.data.own:
        folder = f"{data_folder(run)}/DIGEST"
    if run.data.raw:
        paths = facts.prepared.blend() if facts.prepared else (f"{folder}/part-0-00000",)
        return dataclasses.replace(run, data=dataclasses.replace(run.data, paths=paths))
    return dataclasses.replace(run, data=dataclasses.replace(run.data, packs=folder)) if run.data.chat else run


def output_folder(run: Run, stage: str, facts: PodFacts) -> str:
    if stage == "import":
        return weights_folder(run, facts)
    return data_folder(run) if stage == "data" else export_draft(run)


def stage_command(run: Run, stage: str, overrides: Sequence[str], facts: PodFacts) -> Command:
    if stage == "data" and run.data.own:  # the same for every engine, and it reads the run itself
        return Command(argv=(f"{facts.runtime}/data/stage.py",))
    return Command(argv=commands_of(run).stage_argv(with_own_data(run, facts), stage, overrides, facts))


def stage_files(run: Run, stage: str, facts: PodFacts) -> Command:
    """The Hugging Face repositories whose small files a stage's pod fetches first, with retries and a clear refusal."""
    training = Command(argv=())
    if stage == "import":
        names = [run.finetune.source]
    elif stage == "data":
        names = [tokenizer(run), *other_tokenizers(run)] if run.data.own or run.validation.sets else []
    else:
        training = commands_of(run).command(with_own_data(run, facts), (), facts)
        names = [*training.hub_repos, run.data.tokenizer, run.finetune.source]
    repos = tuple(dict.fromkeys(name for name in names if name and not name.startswith("/")))
    configs = {repo: config for repo, config in training.hub_configs.items() if repo not in repos}
    return Command(argv=(), hub_repos=repos, hub_configs=configs)


def _folder(run: Run, kind: str, label: str, content: Sequence[object]) -> str:
    """The name holds a hash of all that decides the folder's content, so runs share a folder exactly when they can."""
    digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:8]
    return posixpath.join(run.finetune.folder, kind, f"{run.engine}-{label}-{digest}")


def _model(run: Run) -> Model:
    assert run.model, "only the custom engine has no model, and it has no stages"
    return run.model


def padding(run: Run) -> int:
    """Context parallelism cuts every example into 2 x CP equal parts."""
    return 2 * run.layout.cp if run.layout.cp > 1 else 1


def shape_words(run: Run) -> list[str]:
    model = _model(run)
    return [
        f"model.num_layers={model.layers}",
        f"model.hidden_size={model.hidden}",
        f"model.ffn_hidden_size={model.ffn}",
        f"model.num_attention_heads={model.heads}",
        f"model.num_query_groups={model.kv_groups}",
        f"model.vocab_size={model.vocab}",
    ]
