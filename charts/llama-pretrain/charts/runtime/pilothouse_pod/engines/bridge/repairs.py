"""Repairs to Megatron-Bridge that a real run needs: those that have no setting, or differ between its releases."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from pilothouse_pod.engines.bridge import examples
from pilothouse_pod.engines.bridge.rank_zero import say, warn
from pilothouse_pod.records.log_lines import SKIPPING
from pilothouse_pod.records.survey import GPU_FLOOR
from pilothouse_pod.spec.run import Span

_TELL_EVERY = 10  # skipped steps


def repair(config: Any, validation_paths: Sequence[str]) -> None:
    dataset, saves = config.dataset, bool(config.checkpoint.save)
    if validation_paths:
        from megatron.core.datasets.utils import get_blend_from_list

        dataset.blend_per_split = [dataset.blend, get_blend_from_list(list(validation_paths)), None]
        dataset.blend = dataset.split = None
    if config.train.eval_iters and examples.packing(dataset):
        examples.hold_out(dataset)
    if config.comm_overlap is None and (config.model.virtual_pipeline_model_parallel_size or 1) > 1 and saves:
        # Until Core 0.21, batched sends between just two ranks swap activations and gradients.
        config.model.overlap_p2p_comm, config.model.batch_p2p_comm = True, False
    if config.scheduler.override_opt_param_scheduler:
        _keep_learning_rates()
    if config.train.exit_signal_handler:
        _listen_for_sigterm()
    if config.ddp.use_megatron_fsdp and getattr(config.mixed_precision, "grad_reduce_in_fp32", False):
        import torch

        # Without this, 0.8.0 goes back to bf16. An override of it would stay text, as the field starts as null.
        config.ddp.megatron_fsdp_main_grads_dtype = torch.float32


def skip(config: Any, spans: Sequence[Span]) -> None:
    """Until 0.8.0 a skip moves on in the data only at the pipeline's ends, though every stage reads packs."""
    from megatron.bridge.training import train

    steps = {*(config.train.iterations_to_skip or ()), *(step for span in spans for step in span.steps)}
    if not steps:
        return
    config.train.iterations_to_skip = sorted(steps)
    dummy_step = train._dummy_train_step

    def read_and_tell(state: Any, data: Any, *_: Any, **__: Any) -> None:
        import torch

        # Given no pipeline group, every stage acts as the first, and so reads its batch.
        dummy_step(state, data, SimpleNamespace(pp=None))
        if (state.train_state.step + 1) % _TELL_EVERY == 0:
            torch.distributed.barrier()  # so that rank 0 speaks for the slowest
            say(f"{SKIPPING}{state.train_state.step + 1}")

    train._dummy_train_step = read_and_tell


def skip_first_steps(state: Any, data: Any, groups: Any) -> None:
    """Bridge turns on the gathering of parameters at the end of its first step, and never if it skips that one."""
    from megatron.bridge.training.train import _should_skip_and_handle_iteration as skipped

    while state.cfg.train.iterations_to_skip and skipped(state, data, groups):
        pass


def report_stragglers(config: Any, every_s: int) -> None:
    """No override can do this: the section starts as null, and once it is set Bridge raises if NVRx is missing."""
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


def allow_for_no_nvrx(checkpoint: Any) -> None:
    from megatron.core.dist_checkpointing.strategies import torch as strategies

    if hasattr(strategies, "get_async_strategy"):
        try:
            strategies.get_async_strategy(getattr(checkpoint, "async_strategy", "mcore"))
        except ImportError:
            checkpoint.async_strategy = "mcore"  # the documented fallback raises instead
    elif not strategies.HAVE_NVRX:  # from 0.8.0 there is no other writer
        checkpoint.async_save = False
        warn("saves block, as this Megatron-Bridge saves in the background only with nvidia-resiliency-ext")


def _keep_learning_rates() -> None:
    """A checkpoint brings back each parameter group's own peak and floor, which beat the scheduler's (Core 0.18)."""
    from megatron.core.optimizer import distrib_optimizer, optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler as Scheduler

    # From 0.19 a saved group is also looked up by its rates, so it would not be found once they change.
    keys = tuple(key for key in optimizer.param_group_identifier_keys if key not in ("max_lr", "min_lr"))
    optimizer.param_group_identifier_keys = distrib_optimizer.param_group_identifier_keys = keys
    create, load = Scheduler.__init__, Scheduler.load_state_dict

    def create_and_keep_rates(scheduler: Any, *arguments: Any, **keywords: Any) -> None:
        create(scheduler, *arguments, **keywords)
        groups = scheduler.optimizer.param_groups
        scheduler.own_rates = [{key: group[key] for key in ("max_lr", "min_lr") if key in group} for group in groups]

    def restore_and_load(scheduler: Any, *arguments: Any, **keywords: Any) -> None:
        for group, rates in zip(scheduler.optimizer.param_groups, scheduler.own_rates, strict=False):
            group.update(rates)
        load(scheduler, *arguments, **keywords)

    Scheduler.__init__, Scheduler.load_state_dict = create_and_keep_rates, restore_and_load


def _listen_for_sigterm() -> None:
    """v0.5 asks its handler after each step whether SIGTERM came, but never installs it. v0.6.0 does."""
    from megatron.bridge.training.state import GlobalState

    create = GlobalState._set_signal_handler

    def create_and_install(state: Any) -> None:
        create(state)
        handler = state._signal_handler
        if handler and handler.original_handler is None:
            handler.__enter__()

    GlobalState._set_signal_handler = create_and_install
