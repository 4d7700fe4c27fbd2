"""Fetching programs from conda-forge."""

import asyncio
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pilothouse.errors import PilothouseError


def fetch(spec: str, prefix: Path, program: str, platform: str = "") -> Path:
    """Install the package `spec` in its own folder, unless that is done, and return the path of `program`.

    `platform`, such as linux-aarch64, is for a program that another machine will run.
    """
    path = prefix / "bin" / program
    done = prefix / ".complete"
    if done.exists() and path.exists():
        return path
    import filelock

    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(prefix.parent / ".lock"):
            if not (done.exists() and path.exists()):
                shutil.rmtree(prefix, ignore_errors=True)
                with ThreadPoolExecutor(1) as pool:  # a notebook's own thread is running a loop already
                    pool.submit(asyncio.run, _install(spec, prefix, platform)).result()
                done.touch()
    except Exception as error:  # rattler's errors share no base class
        reason = " ".join(str(error).split())
        raise PilothouseError(f"could not fetch {spec} from conda-forge ({reason}); put {program} on PATH") from error
    return path


async def _install(spec: str, prefix: Path, platform: str) -> None:
    import rattler

    target: Any = platform or None
    wanted: Any = [target, "noarch"] if target else None
    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], platforms=wanted, virtual_packages=system)
    with tempfile.TemporaryDirectory(dir=prefix.parent) as cache:
        await rattler.install(
            records, prefix, cache_dir=Path(cache), platform=target and rattler.Subdir(target), show_progress=False
        )
