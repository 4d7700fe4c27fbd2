"""Stands in for a node that dies. In a run's first attempt, the rank is killed after a chosen step.

The rank sends the signal itself, because a tiny model's steps are over before anyone else could see them.
"""

import os
import signal
from typing import Any

VARIABLE = "PILOTHOUSE_KILL_AFTER_STEP"


def install_if_asked() -> None:
    if not os.environ.get(VARIABLE) or os.environ.get("PILOTHOUSE_RESTART_ATTEMPT") != "0":
        return
    from megatron.bridge.training.checkpointing import DefaultCheckpointManager

    last_step, finalize = int(os.environ[VARIABLE]), DefaultCheckpointManager.finalize_async_saves

    def finalize_or_die(self: Any, state: Any, **options: Any) -> None:
        """Bridge calls this before each step. A save under way may end first, so that there is one to resume from."""
        if state.train_state.step < last_step:
            finalize(self, state, **options)
            return
        finalize(self, state, blocking=True)
        os.kill(os.getpid(), signal.SIGKILL)

    DefaultCheckpointManager.finalize_async_saves = finalize_or_die
