"""Fetching programs from conda-forge."""

import asyncio
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pilothouse.errors import PilothouseError


def fetch(spec: str, prefix: Path, program: str) -> Path:
    """Install the package `spec` in its own folder, unless that is done, and return the path of `program`."""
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
                    pool.submit(asyncio.run, _install(spec, prefix)).result()
                done.touch()
    except Exception as error:  # rattler's errors share no base class
        reason = " ".join(str(error).split())
        raise PilothouseError(f"could not fetch {spec} from conda-forge ({reason}); put {program} on PATH") from error
    return path


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    with tempfile.TemporaryDirectory(dir=prefix.parent) as cache:
        await rattler.install(records, prefix, cache_dir=Path(cache), show_progress=False)
