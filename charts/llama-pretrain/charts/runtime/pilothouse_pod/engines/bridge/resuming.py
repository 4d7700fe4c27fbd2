"""Resuming from a checkpoint: the settings that must stay as they were saved, and recovery from faulty older saves."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from pilothouse_pod.engines.bridge import overriding, resharding, saving
from pilothouse_pod.engines.bridge.rank_zero import from_rank_0, say, warn
from pilothouse_pod.engines.bridge.saved import HOLDS_GRADIENTS, Saved
from pilothouse_pod.records.exit_codes import refuse
from pilothouse_pod.spec.run import Layout, Run, Span

# These decide what the numbers in the optimizer's state mean.
_STATE_MEANING = (
    "optimizer.use_precision_aware_optimizer",
    "optimizer.main_grads_dtype",
    "optimizer.exp_avg_dtype",
    "optimizer.exp_avg_sq_dtype",
    "model.moe_mlp_glu_interleave_size",
    "peft.target_modules",
    "peft.dim",
    "peft.alpha",
)
# These decide where in the state each number is stored, unless the checkpoint is reshardable.
_STATE_LAYOUT = (
    "mixed_precision.grad_reduce_in_fp32",
    "mixed_precision.fp8_param_gather",
    "mixed_precision.fp4_param_gather",
    "mixed_precision.reuse_grad_buf_for_mxfp8_param_ag",
    "mixed_precision.first_last_layers_bf16",
    "mixed_precision.num_layers_at_start_in_bf16",
    "mixed_precision.num_layers_at_end_in_bf16",
    "ddp.num_distributed_optimizer_instances",
)
_PARALLELISM = {"tensor_model": "tp", "pipeline_model": "pp", "virtual_pipeline_model": "vp", "expert_model": "ep"}
_MAX_WEIGHT_GAP = 0.05  # rounding to bf16 moves a weight by 0.4% at most


def match_checkpoint(config: Any, saved: Saved) -> dict[str, object]:
    """Takes over the checkpoint's settings, and returns those that changed. Call it before Bridge finalises them."""
    if not (config.checkpoint.load_optim and saved.get("checkpoint.save_optim")):
        return {}
    not_reshardable = not saved.reshardable
    kept: dict[str, object] = {}
    keys = (*_STATE_MEANING, *_STATE_LAYOUT) if not_reshardable else _STATE_MEANING
    for key in keys:
        section, _, name = key.partition(".")
        target, value = getattr(config, section), saved.get(key)
        if target is None or name not in (saved.config.get(section) or {}):
            continue
        if name.endswith("_dtype"):
            import torch

            dtype = value["_target_"] if isinstance(value, dict) else value
            value = getattr(torch, str(dtype).removeprefix("torch."))
        if not overriding.agree(getattr(target, name), value):
            setattr(target, name, value)
            kept[key] = value
    if not_reshardable and saved.get("ddp.use_distributed_optimizer") and not config.ddp.use_megatron_fsdp:
        _keep_buckets(config, saved)
    return kept


def keep_rates(config: Any, saved: Saved, *, floor: bool) -> None:
    """For a run that began with the trainer's default, which differs between recipes and releases."""
    for name in ("lr", "min_lr") if floor else ("lr",):
        if saved.get(f"optimizer.{name}") is not None:
            setattr(config.optimizer, name, float(saved.get(f"optimizer.{name}")))


def _keep_buckets(config: Any, saved: Saved) -> None:
    """Bridge would choose the gradient buckets by the number of replicas."""
    for section in filter(None, (config.ddp, config.comm_overlap)):
        section.overlap_grad_reduce = saved.get("ddp.overlap_grad_reduce")
        section.bucket_size = saved.get("ddp.bucket_size")
        if not section.overlap_grad_reduce:
            section.overlap_param_gather = False


def layout_key(layout: Layout) -> str:
    """What decides which weights a rank holds. It is stored in checkpoints."""
    return f"tp={layout.tp} pp={layout.pp} vp={layout.vp} ep={layout.ep} etp={layout.etp} {layout.stages}".strip()


def must_reshard(config: Any, resumed: Saved | None, layout: Layout) -> bool:
    if not resumed or not config.checkpoint.load_optim or config.ddp.use_megatron_fsdp:
        return False
    return resumed.layout not in ("", layout_key(layout))


def load_problems(config: Any, resumed: Saved | None, weights: Saved | None) -> Iterator[str]:
    """Why the final configuration cannot load these. `weights` is the checkpoint from which only weights are taken."""
    from megatron.core import package_info

    for each in filter(None, (resumed, weights)):
        is_newer = each.get("checkpoint.ckpt_format") == "torch_dist" and not (each.path / "common.pt").exists()
        if is_newer and package_info.MINOR < 19 and not config.ddp.use_megatron_fsdp:  # its imports lack that file too
            yield f"{each.path} is from a newer Megatron-Bridge than this image's; set workload.image to its run's"
    if weights and weights.holds_gradients:
        yield f"{weights.path} {HOLDS_GRADIENTS}; resume its run for one more step, which saves the true ones"
    if weights and weights.interleaved:
        yield f"{weights.path} has its experts' rows interleaved; export it, and give the export as training.weights"
    if not resumed:
        return
    if resumed.holds_gradients and not config.checkpoint.load_optim:
        yield f"{resumed.path} {HOLDS_GRADIENTS}; only its optimizer has the true ones, so leave load_optim on"
    if resumed.get("ddp.use_megatron_fsdp") and not config.ddp.use_megatron_fsdp:
        yield f"{resumed.path} was saved with FSDP; set training.fsdp=true to go on from it"
    elif resumed.layout and resumed.get("model.moe_mlp_glu_interleave_size"):
        size = resumed.get("model.expert_tensor_parallel_size")  # the optimizer's rows are interleaved in each part
        if config.checkpoint.load_optim and size != config.model.expert_tensor_parallel_size:
            yield f"{resumed.path} was saved with interleaved experts; set training.parallelism.etp={size}"
    elif config.checkpoint.load_optim and not (resumed.layout or resumed.reshardable):
        theirs = {name: resumed.get(f"model.{key}_parallel_size") or 1 for key, name in _PARALLELISM.items()}
        ours = {name: getattr(config.model, f"{key}_parallel_size") or 1 for key, name in _PARALLELISM.items()}
        if theirs != ours and resumed.get("ddp.use_distributed_optimizer") and not config.ddp.use_megatron_fsdp:
            sizes = ",".join(f"training.parallelism.{name}={size}" for name, size in theirs.items())
            yield f"{resumed.path} is not reshardable, and was saved under another layout; set {sizes}"


def prepare_load(config: Any, resumed: Saved | None) -> None:
    """Call it once the configuration is final."""
    from megatron.bridge.training import checkpointing
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy as Loader

    streams = inspect.signature(Loader.__init__).parameters.get("stream_ckpt_dequant")
    if streams and streams.default:
        # Core 0.19 would quantise the two halves of an FP8 weight in turn, into one scale.
        overriding.change_default(Loader, stream_ckpt_dequant=False)
    if not resumed:
        return
    # With expert parallelism each replica has a random state of its own, and one that is absent ends the load.
    groups = [resumed.get("model.expert_model_parallel_size"), config.model.expert_model_parallel_size]
    before = (resumed.get("comm_overlap.data_parallel_size") or 0) * resumed.get("model.context_parallel_size")
    now = config.data_parallel_size * config.model.context_parallel_size
    if max(groups) > 1 and (min(groups) == 1 or before != now):
        config.checkpoint.load_rng = False
    if resumed.interleaved:
        reorder = checkpointing._process_state_dict_for_model_glu_interleaving

        def reorder_on_saves(state: Any, *sizes: Any, interleave: bool = True, **keywords: Any) -> Any:
            return state if interleave else reorder(state, *sizes, interleave=False, **keywords)

        checkpointing._process_state_dict_for_model_glu_interleaving = reorder_on_saves
        warn(f"{resumed.path} was saved with its experts' rows interleaved, and is loaded without reordering them")


def reshard(resumed: Saved, model: list[Any], optimizer: Any, scheduler: Any, groups: Any) -> None:
    """Loads what Bridge was told to leave out. The optimizer's copy of the weights shows whether that went right."""
    resharding.load_optimizer(resumed.path, model, optimizer, scheduler, groups)
    if _weights_disagree(optimizer):
        sys.exit(refuse(f"the optimizer in {resumed.path} does not fit this layout; go back to {resumed.layout}"))
    say(f"[pilothouse] loaded the optimizer that was saved under {resumed.layout}")


def place_schedule(scheduler: Any, run: Run, step: int, skipped: Sequence[Span]) -> None:
    """The scheduler counts sequences since the curve began. A checkpoint may bring those of another batch or curve."""
    curve = from_rank_0(lambda: run.curve)  # whose pod may have found a newer checkpoint of a live run
    if not curve:
        return

    def sequences(steps: float) -> int:
        return round((steps - curve.begin) * run.global_batch_size)

    scheduler.lr_warmup_steps = sequences(curve.warm)
    scheduler.lr_decay_steps = max(sequences(curve.end), scheduler.lr_warmup_steps + 1)
    if curve.shape == "wsd":
        scheduler.wsd_decay_steps = max(scheduler.lr_decay_steps - sequences(curve.falls), 1)
    lag = sum(
        min(span.last, step) - span.first + 1 for span in skipped if span.first <= step
    )  # it does not count these
    scheduler.num_steps = max(sequences(step - lag), 0)
    scheduler.step(0)


def recover(resumed: Saved, model: list[Any], optimizer: Any) -> None:
    """Repairs or refuses a faulty older save. Call it after the load, and before the first step."""
    if resumed.may_be_shifted and not resumed.holds_gradients and _weights_disagree(optimizer):
        way_out = "give it as training.checkpoint.pretrained to a run with another folder, which starts Adam afresh"
        cause = "a fault of Megatron Core in reshardable saves"
        sys.exit(refuse(f"the optimizer's state in {resumed.path} lies under the wrong weights, by {cause}; {way_out}"))
    if resumed.holds_gradients:
        saving.stage_weights(model, optimizer)
        for chunk in model:
            chunk.start_param_sync(force_sync=True)
        warn(f"{resumed.path} {HOLDS_GRADIENTS}; the weights are now those of its optimizer, which are right")


def _weights_disagree(optimizer: Any) -> bool:
    """Whether the model's weights differ from the optimizer's on any rank. Quantised weights cannot be compared."""
    import torch

    worst = torch.zeros(1, device=torch.cuda.current_device())
    for part in saving.sharded_parts(optimizer):
        for shards, masters in zip(part.shard_float16_groups, part.shard_fp32_from_float16_groups, strict=True):
            for shard, master in zip(shards, masters, strict=True):
                if shard is not None and master is not None:
                    gap = (shard.float() - master).norm() / (shard.float().norm() + 1e-6)
                    worst = torch.maximum(worst, gap.detach())
    torch.distributed.all_reduce(worst, torch.distributed.ReduceOp.MAX)
    return bool(worst > _MAX_WEIGHT_GAP)
