"""The script that torchrun starts for each rank: `train.py [key=value ...]`."""

import dataclasses
import gc
import os
import sys
from collections.abc import Sequence

from pilothouse_pod.engines.smoke import data, fabric
from pilothouse_pod.engines.smoke.config import Config, parse
from pilothouse_pod.engines.smoke.data import Dataset, open_dataset
from pilothouse_pod.engines.smoke.logs import print_line, refuse
from pilothouse_pod.records.exit_codes import ConfigError


def _datasets(config: Config) -> tuple[Dataset, Dataset | None]:
    """The training data, and the validation data if it is the user's own."""
    if not (config.packs or config.blend):
        return open_dataset(config), None
    opener = data.open_packs if config.packs else data.open_blend
    dataset = opener(config, held_out=False)
    if not dataset:
        raise ConfigError(f"dataset.packs={config.packs} holds no examples; run the data stage")
    return dataset, opener(config, held_out=True)


def _check_links(config: Config) -> bool:
    """False if a link between the nodes is broken."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # the checks meet in torchrun's store
        return True
    links = []
    if config.prove_nvlink:
        links.append("NVLink")
    if config.prove_network:
        links.append("network")
    for link in links:
        result, output = fabric.check_link(link, config.prove_network or "")
        if result.failed:
            print_line("\n".join([*output.splitlines()[-40:], f"smoke: the {link} check failed: {result.text}"]))
            return False
        if os.environ["RANK"] == "0":
            verdict = f"the {link} check passed" if result.proven else f"warning: the {link} check proved nothing"
            print_line(f"[pilothouse] {verdict}: {result.text}")
    return True


def _train(config: Config, dataset: Dataset, held_out: Dataset | None) -> None:
    # torch takes seconds to import, so bad input is refused first. Collecting garbage meanwhile adds a third.
    gc.disable()
    from pilothouse_pod.checkpoints import checksums
    from pilothouse_pod.engines.smoke import loop
    from pilothouse_pod.engines.smoke.parallel import join
    from pilothouse_pod.engines.smoke.trainer import Trainer

    checksums.install()
    gc.freeze()
    gc.enable()
    world = join(config, alone="WORLD_SIZE" not in os.environ)
    if (config.packs or config.blend) and config.eval_iters and not held_out:
        config = dataclasses.replace(config, eval_iters=0)
        if world.rank == 0:
            print_line("[pilothouse] warning: validation is off, as none of the data is held out")
    loop.run(Trainer(config, world, dataset, held_out))
    world.barrier()


def main(argv: Sequence[str]) -> int:
    try:
        config = parse(argv)
        config.data_parallel_size(int(os.environ.get("WORLD_SIZE", "1")))
        if not _check_links(config):
            return 1
        _train(config, *_datasets(config))
    except ConfigError as error:
        return refuse(error)
    return 0


if __name__ == "__main__":
    # All output is flushed. Skipping teardown keeps a late SIGTERM from changing a finished run's status.
    os._exit(main(sys.argv[1:]))
