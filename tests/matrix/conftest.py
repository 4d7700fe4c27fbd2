import pytest
from gcp_storage_emulator.server import create_server
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from matrix_cluster import Cluster

from pilothouse.sweeps.backends import ClusterBackend
from support.commands import free_port


@pytest.fixture
def cluster(apiserver, namespace, tmp_path, monkeypatch):
    made = Cluster(apiserver, namespace, tmp_path)
    monkeypatch.setattr(ClusterBackend, "wait", lambda backend: made.wait())
    return made


@pytest.fixture
def bucket(monkeypatch):
    port = free_port()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="runs"):
        yield storage.Client(project="test", credentials=AnonymousCredentials()).bucket("runs")
