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
    GOGC="400",  # Helm spends a fifth of each render collecting garbage otherwise
    NO_PROXY="127.0.0.1,localhost",
    PATH=os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]]),
)

# These files take a minute or more. One that started last would leave the other worker idle.
LONG = ("test_real_training", "test_real_faults", "test_matrix_training", "test_smoke_training", "test_matrix_cluster")
# `make test-quick` leaves out these files, the tests that need the API server, and single ones that are marked slow.
SLOW = {
    *LONG,
    # They run torch.
    *("test_diagnose_local_runs", "test_final_configs", "test_finetune_locally", "test_nemo2_for_real"),
    *("test_endings", "test_real_artifacts", "test_real_checkpoints", "test_rehearsal", "test_run"),
    "test_real_probe",
    # They run pods or servers.
    *("test_doctor_command", "test_hub", "test_matrix_scripts", "test_restart_rules", "test_supervisor"),
    # They render, build or parse a great deal.
    *("test_bridge_options", "test_finetune_names_in_wheels", "test_gpu_recipes_values", "test_packaging"),
    *("test_data_blend", "test_headline_run", "test_own_work_in_chart", "test_plan_suggestions"),
    "test_stages_in_chart",
}


def pytest_ignore_collect(collection_path, config):
    """Some of them import torch, which takes seconds."""
    return (config.option.markexpr == "not slow" and collection_path.stem in SLOW) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONG)
    for item in items:
        if item.path.stem in SLOW or "apiserver" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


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
