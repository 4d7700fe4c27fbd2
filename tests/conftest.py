import os
from pathlib import Path

import pytest
from hypothesis import settings

from support import ROOT
from support.apiserver import ApiServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# No test may reach the user's cluster, cloud account or tokens, so they are hidden before anything is imported.
for name in list(os.environ):
    ambient = name.startswith(("HELM_", "KUBE", "GOOGLE_", "GCLOUD_", "GCE_", "CLOUDSDK_", "HF_", "WANDB_", "STORAGE_"))
    if ambient or (name.startswith("PILOTHOUSE_") and not name.startswith("PILOTHOUSE_TEST_")):
        del os.environ[name]
os.environ.update(
    KUBECONFIG="/nonexistent/kubeconfig",
    CLOUDSDK_CONFIG="/nonexistent/gcloud",
    GOOGLE_APPLICATION_CREDENTIALS="/nonexistent/credentials.json",
    NO_GCE_CHECK="true",
    HF_ENDPOINT="http://127.0.0.1:9",
    NO_PROXY="127.0.0.1,localhost",
    PATH=os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]]),
)

# These files take a minute or more. One that started last would leave the other worker idle.
LONG = ("test_real_training", "test_real_faults", "test_matrix_training", "test_smoke_training", "test_matrix_cluster")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONG)


@pytest.fixture(scope="session")
def upstream():
    """The folder of upstream files that we may not commit."""
    if not os.environ.get("PILOTHOUSE_TEST_DATA"):
        pytest.skip("needs upstream files: set PILOTHOUSE_TEST_DATA")
    return Path(os.environ["PILOTHOUSE_TEST_DATA"])


@pytest.fixture(scope="session")
def apiserver(tmp_path_factory):
    """A real kube-apiserver and etcd with the CRDs, shared by all tests. It runs no controllers."""
    with ApiServer(tmp_path_factory.mktemp("apiserver")) as server:
        yield server


@pytest.fixture
def namespace(apiserver):
    return apiserver.new_namespace()
