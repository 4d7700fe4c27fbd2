"""A run's batch, length, rate and warm-up: the user's, else those that it began with, else what suits the model."""

import math
from collections.abc import Callable

from pilothouse_pod.spec import laws
from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.curve import floor_of
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.lengths import MOST_TOKENS, count_of, scheduled_steps
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.run import KEPT, Run
from pilothouse_pod.spec.sizes import FAR_ABOVE, batch_near_useful, node_size, smallest_batch

KEPT_SETTINGS = ("globalBatchSize", "learningRate", "warmupSteps", "steps", "epochs")
_DEFAULT_EPOCHS, _MOST_EPOCHS = 2, 1000
_RATE_OVERRIDES = ("optimizer.lr", "optim.config.lr", "optimizer.optimizer")
_WARMUP_OVERRIDES = ("scheduler.lr_warmup", "scheduler.lr_decay_iters", "optim.lr_scheduler")


def resolve_length(draft: Draft) -> None:
    """The length as it was given. `resolve_steps` turns it into steps, once the batch is known."""
    run, text, began = draft.run, draft.get("tokens"), draft.known.settings
    given = [f"training.{key}={draft.get(key)}" for key in ("tokens", "epochs", "steps") if key in draft.given]
    draft.set(steps=draft.get("steps") or engine_of(run).default_steps)
    if text is not None and not 1 <= count_of(text) <= MOST_TOKENS:
        draft.refuse(f"training.tokens={text} is not a number of tokens up to 1000T; write 500M, 30B or 1.5T")
    elif len(given) > 1:
        draft.refuse(f"{given[0]} and {given[1]} both give the run's length; set one of them to null")
    elif text is not None:
        draft.set(tokens=count_of(text))
    elif "epochs" in draft.given and engine_of(run).built_in:
        if not 0 < draft.get("epochs") <= _MOST_EPOCHS:
            draft.refuse(f"{given[0]} must be above 0 and at most {_MOST_EPOCHS}; 1 to 3 are usual")
        elif not draft.get("data.chat"):
            draft.refuse(f"{given[0]} counts passes over training.data.chat; give other data training.tokens")
        else:
            draft.set(epochs=draft.get("epochs"))
    elif not given and draft.allocation.derives and draft.get("data.chat"):
        if not began:
            draft.set(epochs=1 if run.task == "dpo" else _DEFAULT_EPOCHS)
            draft.explain("epochs", "as Tulu 3")
        else:
            draft.set(epochs=float(began.get("epochs", 0)), steps=_steps_begun_with(draft) or draft.run.steps)
            draft.explain("epochs" if draft.run.epochs else "steps", KEPT)


def resolve_batch(draft: Draft) -> None:
    run, began = draft.run, draft.known.settings
    if "globalBatchSize" in draft.given or not engine_of(run).built_in:
        return
    if began and "globalBatchSize" in began:
        _keep_batch(draft, int(began["globalBatchSize"]))
    elif run.origin.batch and run.starts_anew:
        _follow_batch(draft)
    elif draft.allocation.derives_batch:
        _derive_batch(draft)
    elif run.preset and run.gpus != run.preset.gpus and not run.preset.borrowed_from:
        draft.notice(
            f"the global batch size is rescaled from {run.preset.gbs} on {run.preset.gpus} GPUs to "
            f"{run.global_batch_size} on {run.gpus}; set training.globalBatchSize to choose it"
        )


def _keep_batch(draft: Draft, batch: int) -> None:
    draft.set(global_batch_size=batch)
    draft.explain("globalBatchSize", KEPT)
    stages = draft.run.layout.pp if draft.run.layout.vp > 1 else 1
    replicas = max(draft.run.dp, 1) * stages
    _halve_micro_batch(draft, until=lambda run: batch % (replicas * run.micro_batch_size) == 0)
    if batch % (replicas * draft.run.micro_batch_size):
        draft.problem(
            "batch",
            f"the run keeps the global batch size of {batch} that it began with, which is not a multiple of "
            f"{replicas * draft.run.micro_batch_size}, as this layout needs; change workload.gpus or "
            "training.parallelism, or give `pilothouse update` another training.globalBatchSize",
        )


def _follow_batch(draft: Draft) -> None:
    """As many tokens in a step as its origin had."""
    run, origin = draft.run, draft.run.origin
    batch = origin.batch
    if run.sequence_length != origin.length:
        wanted = origin.batch * origin.length / run.sequence_length
        _halve_micro_batch(draft, until=lambda run: smallest_batch(run) <= wanted)
        batch = max(round(wanted / smallest_batch(draft.run)), 1) * smallest_batch(draft.run)
    _keep_batch(draft, batch)


def _derive_batch(draft: Draft) -> None:
    run, length = draft.run, draft.run.sequence_length
    all_tokens = run.tokens + sum(count_of(each.get("tokens", "")) for each in run.phase.later)
    if run.task == "pretrain":
        assert run.model, "the chart derives a batch only for a model of known size"
        all_steps = (0 if run.tokens else run.steps) + sum(int(each.get("steps", 0)) for each in run.phase.later)
        if all_steps and all_tokens:
            all_tokens += round(all_steps * laws.pretraining_batch(run.model.active_params, 0, all_steps))
        useful, source = laws.pretraining_batch(run.model.active_params, all_tokens, all_steps), laws.LAWS
    else:
        epochs = run.epochs + sum(float(each.get("epochs", 0)) for each in run.phase.later)
        tokens = all_tokens if run.tokens else epochs * draft.known.sequences * length or float("inf")
        most = 2 * laws.DPO_PAIRS * length if run.task == "dpo" else laws.FINETUNE_BATCH
        useful = min(most, tokens / laws.FEWEST_FINETUNE_STEPS)
        source = f"our default, which small data lowers to make {laws.FEWEST_FINETUNE_STEPS} steps"
    useful = max(round(useful), length)
    draft.set(useful_batch=useful)
    _halve_micro_batch(draft, until=lambda run: smallest_batch(run) * length <= FAR_ABOVE * useful)
    draft.set(global_batch_size=batch_near_useful(draft.run, smallest_batch(draft.run)))
    forced = draft.run.global_batch_size * length
    draft.explain("globalBatchSize", source)
    if forced > FAR_ABOVE * useful:
        draft.explain("globalBatchSize", f"the least on {run.gpus} GPUs; {useful:,} tokens would suit, by {source}")
        if (gpus := _gpus_that_serve(draft.run)) < run.gpus:
            draft.notice(
                f"{run.gpus} GPUs force a batch of {forced:,} tokens, where about {useful:,} suit this run, so it "
                f"learns less from the same data; {gpus} GPUs would serve"
            )


def _halve_micro_batch(draft: Draft, until: Callable[[Run], bool]) -> None:
    """Unless the user gave it."""
    least = draft.run.sequences_per_pack
    while "microBatchSize" not in draft.given and draft.run.micro_batch_size > least and not until(draft.run):
        draft.set(micro_batch_size=draft.run.micro_batch_size // 2)


def _gpus_that_serve(run: Run) -> int:
    """Half as many, until the batch is useful or the layout no longer fits whole nodes."""
    layout, gpus = run.layout, run.gpus
    groups = (layout.tp * layout.pp * layout.cp, layout.etp * layout.ep * layout.pp, node_size(run))
    tokens_per_gpu = smallest_batch(run) * run.sequence_length / gpus
    while gpus * tokens_per_gpu > FAR_ABOVE * run.useful_batch and not any(gpus % (2 * size) for size in groups):
        gpus //= 2
    return gpus


def resolve_steps(draft: Draft) -> None:
    run = draft.run
    per_step = run.step_tokens
    if run.epochs:
        batch, epochs = (float(_began(draft, key) or 0) for key in ("globalBatchSize", "epochs"))
        sequences = draft.known.sequences or (epochs and _steps_begun_with(draft) * batch / epochs)
        draft.set(steps=math.ceil(round(run.epochs * sequences / run.global_batch_size, 6)))
    elif run.tokens and not per_step:
        draft.refuse(
            "training.tokens needs training.globalBatchSize and training.sequenceLength on the custom engine; set both"
        )
    elif run.tokens > 1e9 * per_step:
        draft.refuse(
            f"training.tokens={draft.get('tokens')} takes over a billion steps of {per_step} tokens; "
            "raise training.globalBatchSize"
        )
    elif run.tokens:
        draft.set(steps=-(-run.tokens // per_step))
    if run.checkpoint.branch and draft.run.steps:
        draft.set(steps=run.origin.step + draft.run.steps)


def _steps_begun_with(draft: Draft) -> int:
    """As training.steps counts them."""
    before = draft.run.origin.step if draft.run.checkpoint.branch else 0
    return max(int(_began(draft, "steps") or 0) - before, 0)


def resolve_rate(draft: Draft) -> None:
    if draft.run.follows_schedule:
        _follow_rate(draft)
        return
    if not draft.allocation.derives:
        return
    run, began, overrides = draft.run, draft.known.settings, assignments(draft.run.arguments)
    if run.learning_rate is None and not any(key in overrides for key in _RATE_OVERRIDES):
        if began is None:
            _derive_rate(draft)
        else:  # without one in the record, it began with the trainer's
            draft.set(learning_rate=float(began["learningRate"]) if "learningRate" in began else None)
            draft.explain("learningRate", KEPT)
    if run.warmup_steps is None and run.steps and not any(key.startswith(_WARMUP_OVERRIDES) for key in overrides):
        percent = 1 if run.task == "pretrain" or began else 10 if run.task == "dpo" else 3
        steps = int(_began(draft, "steps") or scheduled_steps(draft))
        warmup = int(_began(draft, "warmupSteps") or min(max(steps * percent // 100, 1), 2000))
        draft.set(warmup_steps=min(warmup, max(scheduled_steps(draft) - 1, 0)))
        draft.explain("warmupSteps", KEPT if began else f"{percent}% of the steps, at most 2000")


def _follow_rate(draft: Draft) -> None:
    run, origin, before = draft.run, draft.run.origin, draft.run.origin.curve
    if run.warmup_steps:
        draft.refuse(
            f"training.warmupSteps={run.warmup_steps} would be a second warm-up on one schedule; unset it, "
            "or inherit only the optimizer"
        )
    draft.set(warmup_steps=0)
    draft.explain("warmupSteps", "it goes on with a schedule")
    if not (before and before.peak) or any(key in assignments(run.arguments) for key in _RATE_OVERRIDES):
        return
    if run.learning_rate is None:
        rate, source = before.peak, "that of the schedule which it inherits"
        if "globalBatchSize" in draft.given and run.global_batch_size != origin.batch:
            growth = run.step_tokens / (origin.batch * origin.length)
            rate, source = rate * math.sqrt(growth), f"{source}, times the root of {growth:.3g} for the new batch"
        draft.set(learning_rate=rate)
        draft.explain("learningRate", source)
    floor = before.floor * ((draft.run.learning_rate or 0) / before.peak)
    if run.min_learning_rate is None and not math.isclose(floor, floor_of(draft.run)):
        draft.set(min_learning_rate=floor)
        draft.explain("minLearningRate", "that of the schedule which it inherits")


def _derive_rate(draft: Draft) -> None:
    run, model = draft.run, draft.run.model
    if run.trains_adapter:
        rate, source = laws.LORA_RATE, "as Megatron-Bridge's and LLaMA-Factory's LoRA"
    elif not (model and model.active_params and model.optimizer == "adam" and run.global_batch_size):
        return
    elif run.task != "pretrain":
        rate, source = laws.sft_rate(model.active_params), "scaled by size, between Tulu 3's and SmolLM3's"
    else:
        tokens = max(scheduled_steps(draft), 1) * run.step_tokens
        rate, source = laws.pretraining_rate(model.active_params, tokens), laws.LAWS
        if draft.get("weights") or draft.get("finetune.source") or run.checkpoint.pretrained or run.starts_anew:
            rate, source = rate / 10, f"for trained weights, a tenth of {source}"
    if run.task == "dpo":
        rate, source = rate * laws.DPO_RATE_SHARE, f"a tenth of a fine-tune's, which is {source}"
    # A floor that the user chose for the trainer's rate may be above this one.
    draft.set(learning_rate=max(float(f"{rate:.2g}"), run.min_learning_rate or 0))
    draft.explain("learningRate", source)


def _began(draft: Draft, key: str) -> str:
    return (draft.known.settings or {}).get(key, "")
