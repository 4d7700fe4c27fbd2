"""Put the programs named as arguments in .tools/bin, from conda-forge."""

import sys
from pathlib import Path

from pilothouse.clients import conda, helm
from pilothouse.errors import PilothouseError

TOOLS = Path(__file__).resolve().parents[1] / ".tools"
# Name in .tools/bin -> (package, the program's name in it).
PROGRAMS = {
    "helm": (helm.PACKAGE, "helm"),
    "helm3": ("kubernetes-helm=3.15", "helm"),
    "kube-apiserver": ("kubernetes-server=1.34", "kube-apiserver"),
    "etcd": ("etcd>=3.4.16", "etcd"),
    "shellcheck": ("shellcheck>=0.10", "shellcheck"),
}


def main() -> None:
    (TOOLS / "bin").mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:]:
        package, program = PROGRAMS[name]
        try:
            path = conda.fetch(package, TOOLS / name, program)
        except PilothouseError as error:
            sys.exit(f"error: {error}")
        link = TOOLS / "bin" / name
        if not link.is_symlink():
            link.symlink_to(Path("..") / path.relative_to(TOOLS))


if __name__ == "__main__":
    main()
