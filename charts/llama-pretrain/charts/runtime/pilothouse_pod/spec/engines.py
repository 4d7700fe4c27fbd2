"""What differs between engines. Code asks for a trait, and never for an engine's name."""

import re
from dataclasses import dataclass

from pilothouse_pod.records.checkpoint_files import MEGATRON, NEMO, Convention
from pilothouse_pod.spec.run import Run


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str
    built_in: bool = True  # we start the trainer, and so know its layout and output; else the user's launcher does
    only_probes: bool = False  # the probe is all its work, and nothing is launched
    megatron: bool = False  # it trains with Megatron Core, whose features and rules then apply
    old_core: bool = False  # Megatron Core 0.14, and not 0.18 or later
    has_script: bool = False  # it can start from Megatron-Bridge's run_script.py, whose results NVIDIA publishes
    synthetic: bool = False  # it makes up its own base model and data
    default_steps: int = 0
    default_schedule: str = "cosine"
    context_parallel_tasks: tuple[str, ...] = ()
    tp_beyond_kv_groups: bool = False  # TP may be a multiple of the key-value groups
    training_parts: int = 0  # training's share in its default data split; kept, so validation changes no sample
    checkpoints: Convention | None = None  # how it lays out its folder, which we then verify and prune
    always_reshardable: bool = False  # its checkpoints load under any layout
    restores_schedule: bool = False  # it takes the learning rate's schedule from the checkpoint, not the values
    prunes_after_saving: bool = False  # it may say "saved", and only then delete the oldest checkpoint
    prints_on_first_pod: bool = False  # and not on the last
    streams: bool = False  # it can read its data in the order `stream`
    packs_in_numpy: bool = False  # it reads packed examples from .npy files, and not from Parquet
    traces_on_demand: bool = False  # its ranks answer `pilothouse profile`
    package: str = ""
    known_releases: tuple[str, ...] = ()  # of the package; docs/develop/testing.md says what has run on each


ENGINES = (
    Engine(
        name="bridge",
        default_steps=50,
        megatron=True,
        has_script=True,
        context_parallel_tasks=("pretrain", "sft", "lora"),
        tp_beyond_kv_groups=True,
        training_parts=9999,
        streams=True,
        checkpoints=MEGATRON,
        traces_on_demand=True,
        package="megatron-bridge",
        known_releases=("0.5.0", "0.5.1", "0.6.0", "0.6.2", "0.8.0"),
    ),
    Engine(
        name="nemo2",
        default_steps=50,
        megatron=True,
        old_core=True,
        context_parallel_tasks=("pretrain",),
        training_parts=99990,
        checkpoints=NEMO,
        always_reshardable=True,
        restores_schedule=True,
        prints_on_first_pod=True,
        packs_in_numpy=True,
    ),
    Engine(
        name="smoke",
        synthetic=True,
        default_steps=20,
        default_schedule="constant",
        checkpoints=MEGATRON,
        always_reshardable=True,
    ),
    Engine(name="custom", built_in=False, prunes_after_saving=True),
    Engine(name="probe", built_in=False, only_probes=True),
)


def engine_of(run: Run) -> Engine:
    """A stored run may name an engine from a later release. It is treated like the custom engine."""
    return _BY_NAME.get(run.engine, _BY_NAME["custom"])


def convention_of(run: Run) -> Convention:
    return engine_of(run).checkpoints or MEGATRON


def silent_save_interval(run: Run) -> int:
    """The save interval that the user gave for a custom trainer, or else 0. Built-in trainers log each save."""
    return run.checkpoint.interval if not engine_of(run).built_in and "checkpoint.interval" in run.asked else 0


def has_silent_work(run: Run, last: int, step: int) -> bool:
    """Whether the gap between two steps may hold a save, a validation or a profile that no line announces."""
    for interval in (silent_save_interval(run), run.validation.interval):
        if interval and (step - 1) // interval * interval >= last:  # one of its multiples lies in the gap
            return True
    profile = run.profile
    return profile.is_on and profile.start_step <= step and last <= profile.end_step + 1


def has_newer_bridge(run: Run) -> bool:
    """Whether its image is known to have Megatron-Bridge 0.8.0 or later, whose checkpoints 0.5 cannot read."""
    release = re.search(r"/nemo:([0-9]{2}\.[0-9]{2})", run.image)
    return engine_of(run).has_script and (run.task == "dpo" or bool(release and release[1] >= "26.12"))


def starts_from_script(run: Run) -> bool:
    return engine_of(run).has_script and run.config_source == "script"


_BY_NAME = {engine.name: engine for engine in ENGINES}
