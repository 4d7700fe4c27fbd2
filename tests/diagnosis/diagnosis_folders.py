"""Artifact folders written by hand, and a bucket to put them in."""

import contextlib

from diagnosis_logs import T0, pod_name, stamped
from gcp_storage_emulator.server import create_server

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import Exit, Start, StartId, log_file
from support.commands import free_port


def failed(failure, code=1):
    return Exit(outcome="failed", code=code, finished_at=T0, failure=failure)


def write_start(root, run, index, segments, ended=None, *, attempt=1, stage="workload", uid=""):
    at = 1000 * attempt
    folder = root / StartId(T0 + at, stage, index, f"job{attempt}", f"pod{index}").folder
    folder.mkdir(parents=True)
    start = Start(
        pod=pod_name(index), node=f"node-{index}", stage=stage, index=index, started_at=T0 + at, run=run, jobset_uid=uid
    )
    (folder / "start.json").write_bytes(jsonform.dump(start))
    for number, text in enumerate(segments):
        (folder / log_file(number)).write_text(stamped(text, at + number))
    if ended:
        (folder / "exit.json").write_bytes(jsonform.dump(ended))
    return folder


@contextlib.contextmanager
def emulated_bucket(monkeypatch):
    """Yields a function that copies a folder to gs://runs/PREFIX."""
    from google.cloud.storage import Client

    port = free_port()
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="runs")
    server.start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")

    def upload(folder, prefix):
        bucket = Client.create_anonymous_client().bucket("runs")
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            bucket.blob(f"{prefix}/{path.relative_to(folder)}").upload_from_string(path.read_bytes())

    try:
        yield upload
    finally:
        server.stop()
