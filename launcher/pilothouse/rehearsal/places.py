"""Where the files that a run's pods would read can be read from this machine. Nothing here writes to them."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from typing import Any

from pilothouse.clients.storage import Storage, StorageError, open_storage
from pilothouse.errors import InputError
from pilothouse.values.rendering import Rendered


class Unreachable(Exception):
    """The files may well exist, but not for this machine. The message says why."""


class Places:
    def __init__(self, rendered: Rendered) -> None:
        spec = rendered.pod["spec"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        self._mounts = {each["mountPath"]: volumes[each["name"]] for each in spec["containers"][0]["volumeMounts"]}
        self._has_own_image = not rendered.run.image.startswith("nvcr.io/nvidia/")
        self._failures: dict[str, str] = {}  # by bucket, since each try may take half a minute

    def locate(self, path: str) -> str:
        """A local path, which may not exist, or a gs:// URL. The same path on this machine comes first."""
        if _exists(path):
            return path
        mount = max((each for each in self._mounts if f"{path}/".startswith(f"{each}/")), key=len, default="")
        if not mount:
            if self._has_own_image:
                raise Unreachable("this machine lacks it, and it may be in the run's image")
            return path
        volume, rest = self._mounts[mount], path.removeprefix(mount)
        if "csi" in volume:
            return _url_of(volume["csi"]["volumeAttributes"]) + rest
        if "hostPath" in volume and _exists(volume["hostPath"]["path"] + rest):
            return str(volume["hostPath"]["path"] + rest)
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        raise Unreachable(f"it is on the claim {claim}" if claim else "it is on the cluster's nodes")

    @contextlib.contextmanager
    def reading(self, location: str) -> Iterator[tuple[Storage, str]]:
        """The storage of a location, and the path in it. A bucket that cannot be read raises Unreachable."""
        if not location.startswith("gs://"):
            yield open_storage("/"), location.lstrip("/")
            return
        bucket, _, path = location.removeprefix("gs://").partition("/")
        if bucket not in self._failures:
            try:
                yield open_storage(f"gs://{bucket}"), path.rstrip("/")
                return
            except (StorageError, InputError) as error:
                self._failures[bucket] = str(error)
        raise Unreachable(self._failures[bucket])


def _exists(path: str) -> bool:
    return os.path.exists(path) or os.path.exists(f"{path}.idx") or any(glob.iglob(path, recursive=True))


def _url_of(attributes: dict[str, Any]) -> str:
    prefix = re.search(r"only-dir[=:]/*([^,]*)", attributes["mountOptions"])
    return f"gs://{attributes['bucketName']}/{prefix[1] if prefix else ''}".rstrip("/")
