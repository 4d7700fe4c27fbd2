"""Downloading the datasets that a run names on Hugging Face."""

import fnmatch
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.data.files import DataError, File
from pilothouse_pod.data.job import Job
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.log_lines import say
from pilothouse_pod.spec.inputs import hub_folder

_REVISION = ".revision"  # the commit of the first download, so that no later one mixes two


def download(job: Job) -> None:
    """A file that is there is kept. Raises OSError if the Hub cannot be reached."""
    for entry in job.run.data.hub:
        organisation, name, *below = entry.split("/")
        repository = f"{organisation}/{name}"
        try:
            _download(replace(job, folder=Path(hub_folder(job.run, repository))), repository, "/".join(below))
        except DataError:
            raise
        except Exception as error:  # the client's errors differ between the images' versions
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                way_out = "check the name, accept its licence, and give a valid token in workload.hfTokenSecret"
                raise DataError(f"Hugging Face answered {status} for the dataset {repository}; {way_out}") from None
            if getattr(error, "filename", None):
                raise
            raise OSError(f"the dataset {repository} could not be fetched ({type(error).__name__})") from None


def _download(job: Job, repository: str, below: str) -> None:
    from huggingface_hub import HfApi, hf_hub_download

    pin = job.folder / _REVISION
    found = HfApi().dataset_info(repository, revision=pin.read_text() if pin.exists() else None)
    job.folder.mkdir(parents=True, exist_ok=True)
    if job.index == 0 and not pin.exists():
        job.write(_REVISION, str(found.sha).encode())
    patterns = [below.replace("**/", "*"), os.path.join(below.replace("**/", "*"), "*")]
    paths = [each.rfilename for each in found.siblings or () if not {"", ".."} & set(each.rfilename.split("/"))]
    paths = [
        path for path in paths if any(fnmatch.fnmatchcase(path, each) for each in patterns) and File(path, 0, 0).kind
    ]
    if not paths:
        raise DataError(
            f"the dataset {repository} has no data that we read{below and f' in {below}'}; correct the name"
        )
    drafts = job.draft("download")

    def fetch(path: str) -> None:
        target = job.folder / path
        if not target.exists():
            draft = hf_hub_download(repository, path, repo_type="dataset", revision=found.sha, local_dir=drafts)
            target.parent.mkdir(parents=True, exist_ok=True)
            if not target.exists():  # another pod may be reading its own copy by now
                os.replace(draft, target)

    say(f"fetching {counted(len(paths), 'file')} of the dataset {repository}, at commit {found.sha}")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, job.own_first(paths)))
    shutil.rmtree(drafts, ignore_errors=True)
