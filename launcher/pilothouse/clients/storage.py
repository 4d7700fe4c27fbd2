"""One interface over a local folder and a gs:// prefix. Paths are relative to it, with forward slashes."""

import abc
import contextlib
import itertools
import os
import re
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from pilothouse.errors import InputError, PilothouseError
from pilothouse_pod.records.whole_file import write_whole

PARALLEL = 16  # requests at once
RETRY_S = 30.0  # how long a request that fails with 429, 5xx or a lost connection is tried again
_TIMEOUT_S = (10, 60)  # to connect, and between bytes
_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]")


class StorageError(PilothouseError):
    """A bucket or a file could not be read."""


class NotFoundError(StorageError):
    """There is no such file."""


@dataclass(frozen=True, order=True, slots=True)
class StoredFile:
    path: str
    size: int
    modified_at: float = 0.0  # Unix time


class Traffic:
    """What this process has read from buckets so far."""

    def __init__(self) -> None:
        self.listed = self.files = self.bytes = 0
        self._lock = threading.Lock()

    def add(self, *, listed: int = 0, files: int = 0, size: int = 0) -> None:
        with self._lock:
            self.listed += listed
            self.files += files
            self.bytes += size


TRAFFIC = Traffic()


class Storage(abc.ABC):
    location: str  # as the user would type it, with no slash at its end
    remote: bool  # whether requests are worth making in parallel

    def url(self, path: str) -> str:
        return f"{self.location.rstrip('/')}/{path}" if path else self.location

    @abc.abstractmethod
    def walk(self, folder: str = "") -> list[StoredFile]:
        """Every file under a folder, sorted. A folder that does not exist has none."""

    def walk_wide(self, folder: str) -> list[StoredFile]:
        """The same, for a folder that may hold thousands of numbered folders."""
        return self.walk(folder)

    @abc.abstractmethod
    def children(self, folder: str = "") -> tuple[list[str], list[StoredFile]]:
        """The paths of the folders, and the files, directly in a folder."""

    @abc.abstractmethod
    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        """A file, or `size` bytes of it from `start`."""

    @abc.abstractmethod
    def copy(self, path: str, target: IO[bytes]) -> None:
        """Write a file of any size to `target`."""

    @abc.abstractmethod
    def write(self, path: str, content: bytes) -> None:
        """A small file, whole. A bucket must have been opened with the scope read_write."""

    @abc.abstractmethod
    def delete(self, path: str) -> None:
        """Of a file. A bucket must have been opened with the scope read_write."""

    @abc.abstractmethod
    def under(self, folder: str) -> "Storage":
        """The same storage, seen from a folder in it."""


def is_bucket(location: str) -> bool:
    return location.strip().lower().startswith("gs://")


def open_storage(location: str | Path, scope: str = "read_only") -> Storage:
    text = str(location)
    if is_bucket(text):
        bucket, _, prefix = text.strip()[5:].partition("/")
        if not _BUCKET.fullmatch(bucket):
            raise InputError(f"{text} names no bucket; write gs://BUCKET/FOLDER, with the bucket in lower case")
        return Bucket(client(scope).bucket(bucket), prefix.strip("/"))
    if re.match(r"[A-Za-z][A-Za-z0-9+]*://", text):
        raise InputError(f"{text} cannot be read; give a local path or gs://BUCKET/FOLDER")
    path = os.path.expanduser(text)
    if not os.path.isdir(path):
        raise InputError(f"{text} is not a folder" if os.path.exists(path) else f"{text} does not exist")
    return Folder(Path(path))


class Folder(Storage):
    remote = False

    def __init__(self, root: Path) -> None:
        self.root = root
        self.location = str(root)

    # A long run has a hundred thousand files, and making a Path for each takes longer than the system calls do.

    def walk(self, folder: str = "") -> list[StoredFile]:
        found, pending = [], [folder]
        while pending:
            folders, files = self.children(pending.pop())
            found += files
            pending += [name for name in folders if not os.path.islink(f"{self.location}/{name}")]
        return sorted(found, key=lambda file: file.path)

    def children(self, folder: str = "") -> tuple[list[str], list[StoredFile]]:
        folders, files = [], []
        with contextlib.suppress(NotFoundError), self._errors(folder):
            for entry in sorted(os.scandir(os.path.join(self.location, folder)), key=lambda entry: entry.name):
                path = f"{folder}/{entry.name}" if folder else entry.name
                try:
                    if entry.is_dir():
                        folders.append(path)
                    elif entry.is_file():
                        info = entry.stat()
                        files.append(StoredFile(path, info.st_size, info.st_mtime))
                except OSError:  # a file that a running pod has just replaced
                    continue
        return folders, files

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        with self._errors(path), open(os.path.join(self.location, path), "rb") as file:
            file.seek(start)
            return file.read(size)

    def copy(self, path: str, target: IO[bytes]) -> None:
        with self._errors(path):
            source = (self.root / path).open("rb")
        with source:
            shutil.copyfileobj(source, target)

    def write(self, path: str, content: bytes) -> None:
        try:
            write_whole(self.root / path, content)
        except OSError as error:
            raise StorageError(f"cannot write {self.url(path)}: {error.strerror}") from error

    def delete(self, path: str) -> None:
        try:
            (self.root / path).unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(f"cannot delete {self.url(path)}: {error.strerror}") from error
        with contextlib.suppress(OSError):  # as in a bucket, a folder goes with its last file
            (self.root / path).parent.rmdir()

    def under(self, folder: str) -> Storage:
        return Folder(self.root / folder)

    @contextlib.contextmanager
    def _errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError) as error:
            raise NotFoundError(f"{self.url(path)} does not exist") from error
        except OSError as error:
            raise StorageError(f"cannot read {self.url(path)}: {error.strerror}") from error


class Bucket(Storage):
    remote = True

    def __init__(self, bucket: Any, prefix: str) -> None:
        from google.cloud.storage.retry import DEFAULT_RETRY

        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._retry_options = {
            "retry": DEFAULT_RETRY.with_delay(initial=0.25).with_timeout(RETRY_S),
            "timeout": _TIMEOUT_S,
        }
        self.location = f"gs://{bucket.name}/{prefix}".rstrip("/")

    def walk(self, folder: str = "") -> list[StoredFile]:
        return self._list(folder, None)[1]

    def walk_wide(self, folder: str) -> list[StoredFile]:
        """A listing's pages come one after another, so each ten of the folders get a listing of their own."""
        folders, files = self.children(folder)
        if len(folders) <= PARALLEL:
            return self.walk(folder) if folders else files
        stems: list[str] = []
        for stem in sorted({name[:-1] for name in folders}):
            if not (stems and stem.startswith(stems[-1])):
                stems.append(stem)
        with ThreadPoolExecutor(PARALLEL) as pool:
            listings = pool.map(lambda stem: self._list(folder, None, stem[len(folder) + 1 :])[1], stems)
            found = {file.path: file for file in itertools.chain(files, *listings)}
        return [found[path] for path in sorted(found)]

    def children(self, folder: str = "") -> tuple[list[str], list[StoredFile]]:
        return self._list(folder, "/")

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        if size == 0:
            return b""
        part = {}
        if start or size:
            part = {"start": start, "end": None if size is None else start + size - 1}
        with self._errors(path), contextlib.suppress(_google_errors().RequestRangeNotSatisfiable):
            data = bytes(self._bucket.blob(self._prefix + path).download_as_bytes(**part, **self._retry_options))
            TRAFFIC.add(files=0 if start else 1, size=len(data))
            return data
        return b""

    def copy(self, path: str, target: IO[bytes]) -> None:
        with self._errors(path):
            self._bucket.blob(self._prefix + path).download_to_file(_Counted(target), **self._retry_options)
        TRAFFIC.add(files=1)

    def write(self, path: str, content: bytes) -> None:
        with self._errors(path, role="objectUser"):
            self._bucket.blob(self._prefix + path).upload_from_string(content, **self._retry_options)

    def delete(self, path: str) -> None:
        with contextlib.suppress(NotFoundError), self._errors(path, role="objectUser"):
            self._bucket.blob(self._prefix + path).delete(**self._retry_options)

    def under(self, folder: str) -> Storage:
        return Bucket(self._bucket, (self._prefix + folder).strip("/"))

    def _list(self, folder: str, delimiter: str | None, stem: str = "") -> tuple[list[str], list[StoredFile]]:
        prefix, skip = self._prefix + (f"{folder}/" if folder else ""), len(self._prefix)
        fields = "items(name,size,updated),prefixes,nextPageToken"
        try:
            with self._errors(folder):
                blobs = self._bucket.list_blobs(
                    prefix=prefix + stem, delimiter=delimiter, fields=fields, **self._retry_options
                )
                blobs.item_to_value = lambda _, item: item  # making a Blob of each would take most of the time
                files = []
                for page in blobs.pages:
                    TRAFFIC.add(listed=page.num_items)
                    for item in page:
                        if not item["name"].endswith("/"):  # GCS FUSE marks each folder with an empty object
                            at = datetime.fromisoformat(item["updated"]).timestamp() if item.get("updated") else 0.0
                            files.append(StoredFile(item["name"][skip:], int(item.get("size") or 0), at))
        except NotFoundError as error:
            name = self._bucket.name
            raise InputError(f"there is no bucket gs://{name}; `gcloud storage ls` lists yours") from error
        folders = {name[skip:].rstrip("/") for name in blobs.prefixes}
        return sorted(folders - {folder}), sorted(files, key=lambda file: file.path)

    @contextlib.contextmanager
    def _errors(self, path: str, role: str = "objectViewer") -> Iterator[None]:
        import requests
        from google.auth.exceptions import GoogleAuthError
        from google.cloud.storage.exceptions import DataCorruption

        google, url = _google_errors(), self.url(path)
        try:
            yield
        except google.NotFound as error:
            raise NotFoundError(f"{url} does not exist") from error
        except google.Forbidden as error:
            raise StorageError(
                f"access to {url} was refused (403); ask for roles/storage.{role} on the bucket, "
                "or sign in as another account with `gcloud auth application-default login`"
            ) from error
        except (google.Unauthorized, GoogleAuthError) as error:
            raise StorageError(
                f"your Google credentials were not accepted for {url}; run `gcloud auth application-default login`"
            ) from error
        except DataCorruption as error:
            raise StorageError(f"{url} arrived damaged: its checksum does not match; try again") from error
        except (google.GoogleAPIError, requests.RequestException) as error:
            cause = getattr(error, "cause", None) or error
            reason = f"HTTP {int(cause.code)}" if getattr(cause, "code", None) else type(cause).__name__
            raise StorageError(f"cannot read {url} ({reason}); check the network and try again") from error


class _Counted:
    """A file that adds what is written to it to TRAFFIC."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, data: bytes) -> int:
        TRAFFIC.add(size=len(data))
        return self._file.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _google_errors() -> Any:
    """Imported only when needed, as Google's client is slow to load."""
    from google.api_core import exceptions

    return exceptions


def client(scope: str = "read_only") -> Any:
    import google.auth
    import requests
    from google.auth.credentials import AnonymousCredentials
    from google.auth.transport.requests import AuthorizedSession
    from google.cloud.storage import Client

    credentials: Any = AnonymousCredentials()
    if not os.environ.get("STORAGE_EMULATOR_HOST"):
        try:
            credentials, _ = google.auth.default(scopes=[f"https://www.googleapis.com/auth/devstorage.{scope}"])
        except google.auth.exceptions.GoogleAuthError as error:
            raise StorageError(
                "found no Google credentials to read the bucket with; run `gcloud auth application-default login`, "
                "or point GOOGLE_APPLICATION_CREDENTIALS at a valid key file"
            ) from error
    session = AuthorizedSession(credentials)
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=4 * PARALLEL))
    # Reading needs no project, and a user's credentials often name none.
    made = Client(project=None, credentials=credentials, _http=session)
    # Requests would search the environment for proxies and certificates each time, which is a third of a read's work.
    found = session.merge_environment_settings(made.api_endpoint, {}, None, None, None)
    session.proxies, session.verify, session.trust_env = found["proxies"], found["verify"], False
    return made
