"""What every engine derives alike: the learning-rate schedule, the folder to load, and a name for the run."""

from pilothouse_pod.engines.command import Site
from pilothouse_pod.run import Run


def warmup_steps(run: Run) -> int:
    """Always below the number of steps, which Megatron's scheduler insists on."""
    if run.warmup_steps is not None:
        return run.warmup_steps
    if run.mode == "train":
        return min(max(run.steps // 100, 1), 2000, run.steps - 1)
    return min(10, run.steps // 5)


def load_folder(run: Run, site: Site) -> str:
    """A run resumes from its own checkpoints as soon as it has one."""
    checkpoint = run.checkpoint
    if "checkpoint.loadFrom" in run.asked and not (checkpoint.load_from and checkpoint.folder and site.resumes):
        return checkpoint.load_from
    return checkpoint.folder


def experiment_name(run: Run) -> str:
    layout = run.layout
    sizes = f"tp{layout.tp}_pp{layout.pp}_cp{layout.cp}_vp{layout.vp}_ep{layout.ep}_etp{layout.etp}"
    return run.wandb.name or f"{run.name}_{run.nodes}nodes_{sizes}_{run.micro_batch_size}mbs_{run.global_batch_size}gbs"
