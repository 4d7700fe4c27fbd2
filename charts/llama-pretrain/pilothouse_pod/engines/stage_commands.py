"""Where the stages before a fine-tune write, and the command that each one runs. Nothing here touches a disk."""

import hashlib
import json
import posixpath
import re
from collections.abc import Sequence

from pilothouse_pod.engines.command import Command, Site
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.run import Model, Run

_SHAPES_THE_DATA = re.compile(r"\+*data\.(seed|tokenizer|dataset_kwargs|packed_sequence_specs)\b")  # nemo2's overrides


def weights_folder(run: Run) -> str:
    """The weights that training starts from."""
    if run.checkpoint.pretrained:
        return run.checkpoint.pretrained
    content = shape_words(run) if engine_of(run).synthetic else [run.finetune.source]
    return _folder(run, "weights", _model(run).name, content)


def data_folder(run: Run) -> str:
    """The packed examples. The image counts because each release of the trainer splits and packs in its own way."""
    content = [tokenizer(run), padding(run), run.image, *filter(_SHAPES_THE_DATA.match, run.arguments)]
    if run.config_source != "script":  # which holds out other examples
        content.append(run.config_source)
    if engine_of(run).synthetic:
        content = [_model(run).vocab]
    return _folder(run, "data", f"{_model(run).name}-seq{run.sequence_length}", content)


def tokenizer(run: Run) -> str:
    """The tokenizer of the packed examples, which training must use too."""
    return run.data.tokenizer or _model(run).hub_repo


def output_folder(run: Run, stage: str) -> str:
    return weights_folder(run) if stage == "import" else data_folder(run)


def stage_command(run: Run, stage: str, overrides: Sequence[str], site: Site) -> Command:
    return Command(argv=engine_of(run).commands.stage_argv(run, stage, overrides, site))


def _folder(run: Run, kind: str, label: str, content: Sequence[object]) -> str:
    """Named for all that decides its content, so that runs share a folder exactly when they can."""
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
