"""What the smoke engine refuses, beyond the settings that the table does not give it."""

from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.reading import ArgumentRules

ARGUMENTS = ArgumentRules(
    only_keys=(
        *("checkpoint.save_delay_s", "dataset.root", "dist.distributed_timeout_minutes", "logger.note"),
        *("mixed_precision", "optimizer.lr", "optimizer.min_lr", "rng.seed", "scheduler.lr_decay_iters"),
        *("scheduler.lr_warmup_iters", "train.exit_interval", "train.exit_signal_handler", "train.step_delay_s"),
        "train.task",
    )
)


def check(draft: Draft) -> None:
    model, precision = draft.run.model, draft.run.precision
    assert model
    if model.config and (model.family != "llama" or model.unsized or model.total_params > 2e9):
        draft.refuse(
            f"the smoke engine trains Llama-architecture models of up to 2 billion parameters, and not {model.name}; "
            "rehearse with a smaller one, such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    elif not (model.config or model.name == "tiny_llama") or precision not in ("fp32", "bf16"):
        draft.refuse(
            "the smoke engine trains tiny_llama or a training.modelConfig in fp32 or bf16, "
            f"not {model.name} in {precision}; unset training.model and training.precision"
        )
