"""What a user asked for between two attempts. A pod is not told why it must stop, so only the next start shows it."""

from pilothouse_pod.records.artifact_format import Start

PAUSE, UPDATE, RESIZE, ROLLBACK, REDEPLOYMENT = "pause", "update", "resize", "rollback", "redeployment"


def request_between(before: Start | None, after: Start | None) -> str:
    """Empty if the later attempt is a restart, or if either record is missing."""
    if not (before and after):
        return ""
    if before.jobset_uid == after.jobset_uid and before.run.revision == after.run.revision:
        return PAUSE if paused_since(before, after.last_pause) else ""
    old, new = before.run.checkpoint, after.run.checkpoint
    if new.step and (new.step, new.rollback_id) != (old.step, old.rollback_id):
        return ROLLBACK
    if before.run.gpus != after.run.gpus:
        return RESIZE
    same_env = all(before.env.get(name) == after.env.get(name) for name in after.run.user_env)
    return REDEPLOYMENT if before.run == after.run and same_env else UPDATE


def paused_since(start: Start | None, last_pause: float) -> bool:
    """The times come from users' clocks, so only a change counts, and not their order."""
    return start is not None and last_pause not in (0, start.last_pause)


def stopped_for(request: str) -> str:
    return f"stopped for {'an' if request == UPDATE else 'a'} {request}"
