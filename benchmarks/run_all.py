"""Run the benchmarks named as arguments, or all, and print a Markdown table. Exits 1 if a target is missed."""

import importlib
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main() -> int:
    sys.path.append(str(HERE.parent / "tests"))  # for the test API server and the fault injector
    known = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
    if unknown := set(sys.argv[1:]) - set(known):
        print(f"no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(known)}", file=sys.stderr)
        return 2
    missed = False
    print("| Figure | Measured | Target | Detail |\n|---|---|---|---|")
    for name in sys.argv[1:] or known:
        for figure in importlib.import_module(f"bench_{name}").measure():
            target = "" if figure.at_most is None else f"at most {figure.at_most:g}"
            if figure.at_most is not None and figure.value > figure.at_most:
                missed, target = True, f"{target}: MISSED"
            print(f"| {figure.name} | {figure.value:.4g} {figure.unit} | {target} | {figure.detail} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
