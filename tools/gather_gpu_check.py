"""Pack what tools/gpu_check.py needs on a machine that has only Python and torch, and no network.

That is Helm, Megatron-Bridge, transformers and the command's own packages. Compiled modules have Python's version in
their names, so those of several versions share one folder.
"""

import argparse
import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from gpu_check import ARCHIVE, FILES, MANIFEST, ROOT

from pilothouse.clients import conda, helm
from pilothouse.errors import PilothouseError
from pilothouse.local.library import PINS
from pilothouse.paths import tools_folder

LIMIT_BYTES = 50 * 2**20
CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
WITH_DEPENDENCIES = ("transformers", "typer", "rich", "pyyaml", "psutil", "platformdirs", "xxhash", "simpleeval")
# The dependencies of these are torch, each other, or packages that only a GPU cluster's features need.
COMPILED = ("megatron-core",)
PURE = ("megatron-bridge", "hydra-core", "omegaconf", "antlr4-python3-runtime", "einops", "six", "peft", "accelerate")
UNUSED = ("bin", "hf_xet*", "numpy/**/tests")


def pip_install(folder: Path, *arguments: str) -> None:
    """Adds to the folder. pip itself would replace a package's whole subfolder."""
    pins = [f"--constraint={ROOT / 'constraints.txt'}", f"--constraint={PINS}"]
    with tempfile.TemporaryDirectory() as part:
        options = ["--quiet", "--no-compile", "--ignore-requires-python", f"--target={part}", *pins]
        if subprocess.run([sys.executable, "-m", "pip", "install", *options, *arguments]).returncode:
            sys.exit("error: pip could not fetch those packages; check GPU_PYTHON and GPU_ARCH")
        shutil.copytree(part, folder, dirs_exist_ok=True)


def gather_packages(folder: Path, pythons: list[str], arch: str) -> None:
    tags = [f"--platform=manylinux_2_{minor}_{arch}" for minor in range(17, 29)] + [f"--platform=manylinux2014_{arch}"]
    for version in pythons:
        target = ["--only-binary=:all:", f"--python-version={version}", *tags]
        pip_install(folder, *target, *WITH_DEPENDENCIES)
        pip_install(folder, *target, "--no-deps", *COMPILED)
    pip_install(folder, "--no-deps", *PURE)
    for pattern in UNUSED:
        for path in list(folder.glob(pattern)):
            shutil.rmtree(path)


def helm_for(arch: str) -> Path:
    if arch == platform.machine():
        return conda.fetch(helm.PACKAGE, tools_folder() / "helm", "helm")
    return conda.fetch(helm.PACKAGE, tools_folder() / f"helm-{arch}", "helm", CONDA_PLATFORMS[arch])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", required=True, help="the versions that the GPU machine may have")
    parser.add_argument("--arch", choices=CONDA_PLATFORMS, required=True, help="what `uname -m` prints there")
    given = parser.parse_args()
    for version in given.python:
        if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", version):
            parser.error(f"GPU_PYTHON has {version}; give versions from 3.11 on, such as 3.12")
    with tempfile.TemporaryDirectory() as scratch:
        gather_packages(Path(scratch, "packages"), given.python, given.arch)
        draft = Path(scratch, ARCHIVE)
        with tarfile.open(draft, "w:xz") as archive:
            archive.add(Path(scratch, "packages"), "packages")
            try:
                archive.add(helm_for(given.arch), "helm")
            except PilothouseError as error:
                sys.exit(f"error: {error}")
        size = draft.stat().st_size
        if size >= LIMIT_BYTES:
            sys.exit(f"error: the files have {size / 2**20:.1f} MiB, over the limit of 50; name fewer in GPU_PYTHON")
        FILES.mkdir(exist_ok=True)
        shutil.copyfile(draft, FILES / ARCHIVE)
    (FILES / MANIFEST).write_text(json.dumps({"pythons": given.python, "arch": given.arch}) + "\n")
    print(f"{FILES} has {size / 2**20:.1f} MiB, for Python {', '.join(given.python)} on {given.arch}.")
    print("Copy it with the repository to the machine with the GPU, and run `make gpu-check` there.")


if __name__ == "__main__":
    main()
