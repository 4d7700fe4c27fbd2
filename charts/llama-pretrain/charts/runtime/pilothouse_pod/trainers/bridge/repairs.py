"""What a real run needs of Megatron-Bridge, and that differs between its releases or has no setting."""

import inspect
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from pilothouse_pod.formats.run import Span
from pilothouse_pod.health.standing import GPU_FLOOR
from pilothouse_pod.trainers.bridge import squad


def warn(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"[pilothouse] warning: {text}", flush=True)


def repair(config: Any, validation_paths: Sequence[str]) -> None:
    dataset = config.dataset
    if validation_paths:
        from megatron.core.datasets.utils import get_blend_from_list

        dataset.blend_per_split = [dataset.blend, get_blend_from_list(list(validation_paths)), None]
        dataset.blend = dataset.split = None
    if config.train.eval_iters and squad.packing(dataset):
        squad.hold_out(dataset)
        _skip_validation_if_short()
    if config.scheduler.override_opt_param_scheduler:
        _keep_learning_rates()
    if config.train.exit_signal_handler:
        _listen_for_sigterm()
    nvrx = getattr(config.checkpoint, "async_strategy", "") == "nvrx"
    if config.checkpoint.async_save and nvrx and not _has_nvrx():
        config.checkpoint.async_strategy = "mcore"  # the documented fallback raises instead
    if config.ddp.use_megatron_fsdp and getattr(config.mixed_precision, "grad_reduce_in_fp32", False):
        import torch

        # Without this, 0.8.0 goes back to bf16. An override of it would stay text, as the field starts as null.
        config.ddp.megatron_fsdp_main_grads_dtype = torch.float32


def skip(config: Any, pretraining: ModuleType, spans: Sequence[Span]) -> None:
    """Bridge turns on the gathering of parameters at the end of its first step, and never if it skips that one.

    So steps at the start are skipped before its loop begins.
    """
    steps = {*(config.train.iterations_to_skip or ()), *(step for span in spans for step in span.steps)}
    if not steps:
        return
    from megatron.bridge.training.train import _should_skip_and_handle_iteration as skipped

    config.train.iterations_to_skip, train = sorted(steps), pretraining.train

    def skip_and_train(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(train).bind(*arguments, **keywords).arguments
        while skipped(given["global_state"], given["train_data_iterator"], given["pg_collection"]):
            pass
        return train(*arguments, **keywords)

    vars(pretraining)["train"] = skip_and_train


def report_stragglers(config: Any, every_s: int) -> None:
    """The section starts as null, and with one that is set Bridge raises if NVRx does not import."""
    from megatron.bridge.training import config as sections
    from megatron.bridge.training import nvrx_straggler

    if not nvrx_straggler.HAVE_NVRX:
        warn("resilience.stragglerReport is off, as this image's nvidia-resiliency-ext does not import")
        return
    config.nvrx_straggler = sections.NVRxStragglerDetectionConfig(
        enabled=True,
        report_time_interval=every_s,
        gpu_relative_perf_threshold=GPU_FLOOR,  # its own 0.7 would miss a GPU that is 20% slow
        gpu_individual_perf_threshold=GPU_FLOOR,
    )


def _has_nvrx() -> bool:
    from megatron.core.dist_checkpointing.strategies.torch import get_async_strategy

    try:
        get_async_strategy("nvrx")
    except ImportError:
        return False
    return True


def _keep_learning_rates() -> None:
    """A checkpoint brings back each parameter group's own peak and floor, which beat the scheduler's (Core 0.18)."""
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler as Scheduler

    create, load = Scheduler.__init__, Scheduler.load_state_dict

    def create_and_note(scheduler: Any, *arguments: Any, **keywords: Any) -> None:
        create(scheduler, *arguments, **keywords)
        groups = scheduler.optimizer.param_groups
        scheduler.own_rates = [{key: group[key] for key in ("max_lr", "min_lr") if key in group} for group in groups]

    def restore_and_load(scheduler: Any, *arguments: Any, **keywords: Any) -> None:
        for group, rates in zip(scheduler.optimizer.param_groups, scheduler.own_rates, strict=False):
            group.update(rates)
        load(scheduler, *arguments, **keywords)

    Scheduler.__init__, Scheduler.load_state_dict = create_and_note, restore_and_load


def _listen_for_sigterm() -> None:
    """v0.5 asks its handler after each step whether SIGTERM came, but never installs it. v0.6.0 does."""
    from megatron.bridge.training.state import GlobalState

    create = GlobalState._set_signal_handler

    def create_and_install(state: Any) -> None:
        create(state)
        if (handler := state._signal_handler) and handler.original_handler is None:
            handler.__enter__()

    GlobalState._set_signal_handler = create_and_install


def _skip_validation_if_short() -> None:
    """With fewer packs than replicas, the sampler divides by zero at the first validation."""
    from megatron.bridge.data import loaders

    build = loaders.build_train_valid_test_datasets

    def build_and_count(cfg: Any, *arguments: Any, **keywords: Any) -> Any:
        datasets = build(cfg, *arguments, **keywords)
        packs, needed = len(datasets[1] or ()), cfg.data_parallel_size * cfg.validation.eval_micro_batch_size
        if packs < needed:
            warn(f"validation is off: the held-out examples fill {packs} sequences, and the replicas need {needed}")
            cfg.validation.eval_iters = 0
        return datasets

    loaders.build_train_valid_test_datasets = build_and_count
