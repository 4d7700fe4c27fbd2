"""Fit the planner's constants, and again with each model and each source held out. `make fit` runs it."""

import json
from concurrent.futures import ProcessPoolExecutor

import yaml
from fitting import fit
from measured_runs import timed
from scoring import FOLDS, HELD_OUT, likely_ranges

from pilothouse.planning.cost import constants


def main() -> None:
    runs = timed()
    folds = sorted({(kind, key(each)) for kind, key in HELD_OUT.items() for each in runs})
    with ProcessPoolExecutor() as pool:
        rests = [[each for each in runs if HELD_OUT[kind](each) != name] for kind, name in folds]
        table, *tables = pool.map(fit, [runs, *rests])
    lines = [f"{json.dumps(' '.join(fold))}: {json.dumps(each)}" for fold, each in zip(folds, tables, strict=True)]
    FOLDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    table["range"] = likely_ranges()
    heading = "# Written by `make fit`. constants.py says what each is. range: low and high, over the estimate.\n"
    constants.FILE.write_text(heading + yaml.safe_dump(table))


if __name__ == "__main__":
    main()
