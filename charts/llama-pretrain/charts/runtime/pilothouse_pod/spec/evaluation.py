"""Which benchmarks a run is scored on, and how often."""

import re

from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.lengths import count_of
from pilothouse_pod.spec.settings import SETTINGS

MOST_TASKS = 200


def resolve_evaluation(draft: Draft) -> None:
    """After the checkpoints' interval, which it may change."""
    run, tasks = draft.run, tuple(dict.fromkeys(draft.get("evaluation.tasks") or ()))
    if not SETTINGS["evaluation.tasks"].works_on(run.engine):
        return
    if not tasks:
        for name in ("taskFolder", "every", "reference"):
            if draft.get(f"evaluation.{name}") and "evaluation.tasks" not in draft.given:
                draft.refuse(f"training.evaluation.{name} is set but nothing is scored; set training.evaluation.tasks")
        return
    folder, reference = (draft.absolute(draft.get(f"evaluation.{name}") or "") for name in ("taskFolder", "reference"))
    draft.set_in("evaluation", tasks=tasks, task_folder=folder, reference=reference.rstrip("/"))
    if len(tasks) > MOST_TASKS:
        draft.refuse(f"training.evaluation.tasks names {len(tasks)}, and the limit is {MOST_TASKS}; name their group")
    for task in tasks[:MOST_TASKS]:
        if not re.fullmatch(r"\w[-\w.+:*()=]{0,150}", task) or task.endswith(".yaml"):
            draft.refuse(
                f'training.evaluation.tasks has "{task[:160]}"; give the name of a task, such as hellaswag, and the '
                "folder of your own task files in training.evaluation.taskFolder"
            )
    if folder and not folder.startswith("/"):
        draft.refuse(f"training.evaluation.taskFolder={folder} must be an absolute path on a mount; see volumes.mounts")
    if reference and not re.match("/|gs://[a-z0-9]", reference):
        draft.refuse(f"training.evaluation.reference={reference} must be a run's folder: gs://…, or a path on a mount")
    if not (run.checkpoint.folder and run.artifacts.folder):
        draft.refuse(
            "training.evaluation.tasks scores checkpoints, and keeps the scores in the artifact folder; "
            "set training.mode=train and artifacts.bucket (--bucket)"
        )
    elif run.task == "pretrain" and not run.data.tokenizer:
        draft.refuse("training.evaluation.tasks needs the tokenizer of the run's data; set training.data.tokenizer")
    elif draft.get("evaluation.every"):
        _resolve_every(draft, str(draft.get("evaluation.every")).strip())
    elif run.own_steps > 1000 and not run.checkpoint.keep_every and run.training_stage.trains:
        draft.notice("the run has no milestones, so only its end is scored; set training.evaluation.every")


def _resolve_every(draft: Draft, text: str) -> None:
    run, count, interval = draft.run, count_of(text), draft.run.checkpoint.interval
    in_tokens = bool(re.search("[a-zA-Z]", text))
    if not count or (not in_tokens and ("." in text or count >= 10**8)):
        draft.refuse(f"training.evaluation.every={text} must be steps, such as 1000, or tokens, such as 50B")
        return
    every = max(round(count / max(run.step_tokens, 1)), 1) if in_tokens else count
    draft.set_in("evaluation", every=every)
    if 0 < run.steps < every and not run.phase.name:
        draft.notice(f"training.evaluation.every={text} is {every} steps of {run.steps}, so only the end is scored")
    elif "checkpoint.interval" not in draft.given:
        # Saves that fall on its multiples, if that takes less than twice as many.
        longest = min(interval, every)
        dividing = (each for each in range(longest, longest // 2, -1) if not every % each)
        draft.set_in("checkpoint", interval=next(dividing, interval))
    elif every < interval:
        draft.refuse(
            f"training.evaluation.every={text} asks for a score every {every} steps, and training.checkpoint.interval="
            f"{interval} saves less often; unset the interval, or lower it"
        )
