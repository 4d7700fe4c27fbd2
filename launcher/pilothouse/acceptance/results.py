"""Where an acceptance reads its releases' artifacts: in the bucket, or in a folder where that is mounted."""

from pathlib import Path

from pilothouse.clients.storage import open_storage
from pilothouse.errors import InputError
from pilothouse.files.text import at_home
from pilothouse_pod.formats.run import Run


class Results:
    def __init__(self, run: Run, mount: Path | None) -> None:
        """Refuses now what could only be found after the tests."""
        if not run.artifacts.url:
            raise InputError("accept reads the results from a bucket; add --bucket NAME, or set PILOTHOUSE_BUCKET")
        self._mount = mount and at_home(mount)
        if not self._mount:
            open_storage(run.artifacts.url).children()
        elif self._mount.is_file() or not self._mount.parent.is_dir():  # the folder itself may come with the first pod
            raise InputError(f"--read-from {mount} is not a folder; name the one at which the bucket is mounted")

    def of(self, run: Run) -> str:
        path = run.artifacts.url.removeprefix("gs://").partition("/")[2]
        return str(self._mount / path) if self._mount else run.artifacts.url
