"""Logs in the trainers' formats, and run folders with a chosen history."""

import functools
import itertools

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import Exit, Failure, Start, StartId, log_file, timestamp
from pilothouse_pod.records.set_loss import SetLoss
from support.commands import chart

T0 = 1_750_000_000.0
HEADLINE = "llama31-405b-fp8mx"
CRASH = Failure(cause="gpu_fault", kind="fault", summary="A GPU failed.", evidence="Xid 79", pod="p-7", node="node-7")
ECHO = Failure(cause="peer_closed", kind="echo", summary="A peer went away.")
_serial = itertools.count()


@functools.cache
def run_of(*sets, recipe=HEADLINE, platform=None):
    return chart(*sets, recipe=recipe, platform=platform).run


def two_pods(*sets):
    return run_of("workload.gpus=8", *sets, recipe="llama3-8b-bf16")


def loss_at(step):
    return round(1 + 10 / step, 4)


def bridge_line(step, total=50, seconds=62.53, loss=None, batch=1536, metrics=None):
    loss = loss_at(step) if loss is None else loss
    field, norm = ("", "nan") if loss == "vanished" else (f" lm loss: {loss:.6E} |", 1.162)
    field += "".join(f" {name}: {value:.6E} |" for name, value in (metrics or {}).items())
    return (
        f" [2026-01-02 03:04:05] iteration {step:8d}/{total:8d} | consumed samples: {step * batch:12d} |"
        f" elapsed time per iteration (ms): {seconds * 1000:.1f} | learning rate: 2.400000E-04 |"
        f" global batch size: {batch:5d} |{field} loss scale: 1.0 | grad norm: {norm} |"
        " number of skipped iterations:   0 | number of nan iterations:   0 |"
    )


def validation_lines(step, names):
    """The nth name's loss is n above the step's, counting from 1, and its bits per byte are a third of that."""
    losses = [SetLoss(step, name, loss_at(step) + n, (loss_at(step) + n) / 3) for n, name in enumerate(names, 1)]
    return [*map(str, losses), f" validation loss at iteration {step} | lm loss value: {loss_at(step) + 1:.6E} | "]


def step_time_line(seconds):
    return f"Step Time : {seconds:.2f}s GPU utilization: 1984.0MODEL_TFLOP/s/GPU"


def memory_line(rank, allocated):
    return (
        f"[Rank {rank}] (after 2 iterations) memory (GB) | mem-allocated-gigabytes: 1.5 |"
        f" mem-max-allocated-gigabytes: {allocated} | mem-max-reserved-gigabytes: {allocated + 10}"
    )


def nemo_line(step, total=50, seconds=62.53):
    return (
        f"Training epoch 0, iteration {step - 1}/{total - 1} | lr: 1.649e-06 | global_batch_size: 1536 |"
        f" global_step: {step - 1} | reduced_train_loss: {loss_at(step)} | train_step_timing in s: {seconds}"
    )


def dllogger_line(step, seconds=62.53):
    data = f'"reduced_train_loss": {loss_at(step)}, "global_step": {step - 1}.0, "train_step_timing in s": {seconds}'
    return f'DLLL {{"timestamp": "1739210331.7", "type": "LOG", "step": {step - 1}, "data": {{{data}}}}}'


def headline_log(steps=range(1, 51), line=bridge_line):
    """The first three steps are slow, as real ones are."""
    return "".join(line(step, seconds=200.0 if step <= 3 else 62.53) + "\n" for step in steps)


def write_pod(root, run, index, started_at, lines, ended, *, job, stage=None, release="first"):
    """`lines` are pairs of a time and a text. Returns the start's folder."""
    stage = stage or run.training_stage.name
    folder = root / StartId(started_at, stage, index, job, f"pod{next(_serial)}").folder
    folder.mkdir(parents=True)
    names = {"pod": f"{stage}-{index}", "node": f"node-{index}", "jobset_uid": release}
    start = Start(stage=stage, index=index, started_at=started_at, run=run, **names)
    (folder / "start.json").write_bytes(jsonform.dump(start))
    (folder / log_file(0)).write_text("".join(f"{timestamp(at)} {text}\n" for at, text in lines))
    if ended:
        (folder / "exit.json").write_bytes(jsonform.dump(ended))
    return folder


def exit_of(outcome, at, failure=None, will_restart=False):
    code = {"succeeded": 0, "failed": 1, "interrupted": 143}[outcome]
    return Exit(outcome=outcome, code=code, finished_at=at, failure=failure, will_restart=will_restart)


def write_attempt(
    root, run, steps, outcome="succeeded", *, at=T0, seconds=10.0, saves=(), release="first", metrics=None, **ending
):
    """Start-up takes 100 s, a save 20 s and the exit 5 s. An outcome of None leaves no exit records.

    `metrics` gives a step's other figures by name. Returns the pods' folders.
    `validated` maps a step to the names of the sets that are scored after it.
    """
    validated = ending.pop("validated", {})
    logs = [[(at, "[pilothouse] starting")] for _ in range(run.nodes)]
    now, steps = at + 100, list(steps)
    if steps and steps[0] > 1:
        logs[0].append((now - 1, f"  successfully loaded checkpoint from /c [ t 0/1 ] at iteration {steps[0] - 1}"))
    for step in steps:
        now += seconds
        logs[0].append((now, step_time_line(seconds)))
        line = bridge_line(step, run.steps, seconds, batch=run.global_batch_size, metrics=metrics and metrics(step))
        logs[-1].append((now, line))
        if step == steps[0]:
            logs[0].append((now, memory_line(0, 150.5)))
            logs[-1].append((now, memory_line(run.gpus - 1, 120)))
        if step in validated:
            logs[-1] += [(now, line) for line in validation_lines(step, validated[step])]
        if step in saves:
            logs[0].append((now, f"saving checkpoint at iteration {step:7d} to /c in torch_dist format"))
            now += 20
            logs[0].append((now, f"  successfully saved checkpoint from iteration {step:7d} to /c"))
    ended, job = outcome and exit_of(outcome, now + 5, **ending), f"job{next(_serial)}"
    return [
        write_pod(root, run, index, at + index / 100, lines, ended, job=job, release=release)
        for index, lines in enumerate(logs)
    ]
