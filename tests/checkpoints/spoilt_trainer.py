"""The smoke trainer, with a corruption at step 26 of its first attempt, and a batch at step 55 that always harms."""

import os
import sys

from pilothouse_pod.engines.smoke import train
from pilothouse_pod.engines.smoke.trainer import Trainer

step = Trainer.train_step


def spoilt_step(trainer):
    result = step(trainer)
    if result.step == 55 or (result.step, os.environ["PILOTHOUSE_RESTART_ATTEMPT"]) == (26, "0"):
        for weight in trainer.weights().values():
            weight.mul_(-5)
    return result


Trainer.train_step = spoilt_step
os._exit(train.main(sys.argv[1:]))
