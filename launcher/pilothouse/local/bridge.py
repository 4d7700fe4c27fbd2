"""The bridge engine on this machine: what cannot run here, and the library and stand-ins that its pods get."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from pilothouse.errors import InputError
from pilothouse.local import library
from pilothouse.local.machine import Machine
from pilothouse.values.rendering import Rendered
from pilothouse_pod.engines.bridge.command import SCRIPT
from pilothouse_pod.spec.engines import engine_of, has_newer_bridge
from pilothouse_pod.spec.run import Model, Run

STANDINS = Path(__file__).with_name("standins") / "startup"
_REHEARSE = "`pilothouse rehearse`, with the same arguments, tries a small copy of the run here"
_RANK_BYTES = 10**9  # for torch and Megatron themselves


def python_path(run: Run, given: str) -> str:
    """The PYTHONPATH of a pod. It is left as it is for a run whose values bring their own Megatron-Bridge."""
    folders = [folder for folder in given.split(os.pathsep) if folder]
    own = [os.path.dirname(run.entrypoint), *(folders if "PYTHONPATH" in run.user_env else ())]
    if not engine_of(run).has_script or library.is_in(own):
        return given
    newer = has_newer_bridge(run)
    ours = library.folders(newer=newer) if library.is_installed(newer=newer) and not library.is_in(sys.path) else []
    return os.pathsep.join([str(STANDINS), *folders, *map(str, ours)])


def has_plain_layers(model: Model) -> bool:
    """Whether the stand-ins build its layers."""
    return model.modelled and not model.gpu_only


def require_runnable(rendered: Rendered, machine: Machine) -> None:
    run = rendered.run
    brings_its_own = run.entrypoint or rendered.has_own_launcher or {"PATH", "PYTHONPATH"} & set(run.user_env)
    only_tokenises = run.data.own and all(stage.name == "data" for stage in run.stages)
    if not engine_of(run).has_script or brings_its_own or only_tokenises:
        return
    found = list(obstacles(run, machine)) if run.training_stage.trains else []
    if found:
        way_out = _REHEARSE if run.model and has_plain_layers(run.model) else "Try a few steps of it on the cluster"
        raise InputError(f"this machine cannot train that run: {'; '.join(found)}. {way_out}")
    library.require(newer=has_newer_bridge(run))


def obstacles(run: Run, machine: Machine) -> Iterator[str]:
    model = run.model
    assert model
    on_gpus = machine.trains_on_gpus(run)
    if run.config_source == "script" and not os.path.exists(SCRIPT):
        yield "it starts from NVIDIA's run_script.py, which is only in the image (set training.configSource=library)"
    if not (on_gpus and machine.has_transformer_engine):
        features = list(_gpu_features(run, model))
        if features:
            yield f"it needs a GPU with Transformer Engine for {', '.join(features)}"
    needed = _least_bytes(run, model)
    available = sum(machine.gpu_bytes[: run.gpus]) if on_gpus else machine.memory_bytes
    if needed > available and not run.dry_run:
        where = "its GPUs have" if on_gpus else "it has"
        yield f"{model.name} needs at least {needed / 1e9:,.0f} GB of memory, and {where} {available / 1e9:,.0f} GB"


def _gpu_features(run: Run, model: Model) -> Iterator[str]:
    tuning = run.tuning
    used = {
        f"training.precision={run.precision}": run.precision != "bf16",
        "training.fsdp": tuning.fsdp,
        "training.cudaGraphs": tuning.graphs,
        "training.userBuffers": tuning.user_buffers,
        "training.offloadLayers": tuning.offload_layers,
        f"training.moe.dispatcher={tuning.dispatcher}": tuning.dispatcher,
        "training.moe.overlap": tuning.a2a_overlap,
        # The stand-ins would build plain decoder layers in their place, which is another model.
        f"the layers of {model.name}": not has_plain_layers(model),
    }
    return (name for name, is_used in used.items() if is_used)


def _least_bytes(run: Run, model: Model) -> float:
    """On the low side, so that only a run that cannot fit is refused. Of the activations it counts the logits."""
    parameters = model.total_params
    if any(setting.startswith("model.") for setting in run.overridden.values()):  # the count is of the old shape
        width = model.experts * model.expert_ffn or model.ffn
        parameters = model.hidden * (model.vocab + model.layers * (2 * model.hidden + 3 * width))
    copies = max(1, run.gpus // (run.layout.tp * run.layout.pp * run.layout.ep))
    # Each copy has bf16 weights and fp32 gradients. The copies share the fp32 weights and Adam's two moments.
    each = 2 * copies if run.trains_adapter else 6 * copies + 12
    logits = 8 * model.vocab * run.sequence_length * run.micro_batch_size * run.dp
    return parameters * each + logits + _RANK_BYTES * run.gpus
