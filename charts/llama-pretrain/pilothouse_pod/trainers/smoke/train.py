"""The script that torchrun starts for each rank: `train.py [key=value ...]`."""

import gc
import os
import sys
from collections.abc import Sequence

from pilothouse_pod.trainers.smoke.config import Config, ConfigError, parse
from pilothouse_pod.trainers.smoke.data import Dataset, open_dataset
from pilothouse_pod.trainers.smoke.logs import refuse


def _train(config: Config, dataset: Dataset) -> None:
    # torch takes seconds to import, so bad input is refused first. Collecting garbage meanwhile adds a third.
    gc.disable()
    from pilothouse_pod.trainers.smoke import loop
    from pilothouse_pod.trainers.smoke.trainer import Trainer
    from pilothouse_pod.trainers.smoke.world import join

    gc.freeze()
    gc.enable()
    world = join(config, alone="WORLD_SIZE" not in os.environ)
    loop.run(Trainer(config, world, dataset))
    world.barrier()


def main(argv: Sequence[str]) -> int:
    try:
        config = parse(argv)
        config.data_parallel_size(int(os.environ.get("WORLD_SIZE", "1")))
        _train(config, open_dataset(config))
    except ConfigError as error:
        return refuse(error)
    return 0


if __name__ == "__main__":
    # All output is flushed. Skipping teardown keeps a late SIGTERM from changing a finished run's status.
    os._exit(main(sys.argv[1:]))
