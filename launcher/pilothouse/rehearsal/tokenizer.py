"""The run's tokenizer, copied for a rehearsal; or a stand-in, if this machine cannot reach it."""

import fnmatch
import os
import posixpath
from dataclasses import dataclass
from pathlib import Path

from pilothouse.rehearsal import made_up
from pilothouse.rehearsal.places import Places, Unreachable
from pilothouse.rehearsal.results import Findings
from pilothouse_pod.data.files import DataError
from pilothouse_pod.engines.hub_fetch import SMALL_FILES
from pilothouse_pod.engines.stage_commands import tokenizer
from pilothouse_pod.spec.run import Run


@dataclass(frozen=True)
class TokenizerCopy:
    folder: Path
    name: str  # the real one's; empty for the stand-in

    @property
    def has_template(self) -> bool:
        settings = self.folder / "tokenizer_config.json"
        in_settings = settings.is_file() and b'"chat_template"' in settings.read_bytes()
        return in_settings or any(self.folder.glob("chat_template.*"))


def copy_tokenizer(run: Run, places: Places, token: str | None, folder: Path, findings: Findings) -> TokenizerCopy:
    name = tokenizer(run)
    folder.mkdir(parents=True)
    try:
        if not name:
            findings.changes.append("the run names no tokenizer, so the copy has one that reads bytes")
        elif name.endswith(".model"):
            raise Unreachable("it is a SentencePiece file")
        else:
            _copy_small_files(places, places.locate(name) if name.startswith("/") else _from_hub(name, token), folder)
            return TokenizerCopy(folder, name)
    except Unreachable as why:
        findings.warnings.append(f"the tokenizer {name} was not tried, as {why}; one that reads bytes stands in")
        for path in folder.iterdir():
            path.unlink()
    made_up.write_tokenizer(folder)
    return TokenizerCopy(folder, "")


def _copy_small_files(places: Places, location: str, folder: Path) -> None:
    with places.reading(location) as (storage, path):
        for each in storage.children(path)[1]:
            name = posixpath.basename(each.path)
            if any(fnmatch.fnmatch(name, pattern) for pattern in SMALL_FILES) and not name.endswith(".index.json"):
                with (folder / name).open("wb") as file:
                    storage.copy(each.path, file)
    if not any(folder.iterdir()):
        raise DataError(f"{location} holds no tokenizer; correct training.data.tokenizer or training.weights")


def _from_hub(name: str, token: str | None) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            folder = snapshot_download(name, allow_patterns=SMALL_FILES, ignore_patterns=["*/*"], token=token)
    except Exception as error:  # the client's errors differ between its releases, and some are its HTTP library's
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status:
            raise Unreachable(f"Hugging Face answered {status} (check the name, or set HF_TOKEN)") from error
        raise Unreachable("Hugging Face cannot be reached") from error
    # Offline or refused, the client returns whatever the cache has, which may be the config alone.
    if not any(file.startswith("tokenizer") for file in os.listdir(folder)):
        raise Unreachable("Hugging Face gave none of its files (check the network, or set HF_TOKEN)")
    return str(folder)
