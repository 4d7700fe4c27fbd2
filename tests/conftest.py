import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from support import ROOT, STARTUP
from support.apiserver import ApiServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

MALLOC = ("hugetlb=1", f"top_pad={2**25}", f"mmap_threshold={2**25}", f"trim_threshold={2**28}")

# No test may reach the user's cluster, cloud account or tokens, so they are hidden before anything is imported.
for name in list(os.environ):
    ambient = name.startswith(("HELM_", "KUBE", "GOOGLE_", "GCLOUD_", "GCE_", "CLOUDSDK_", "HF_", "WANDB_", "STORAGE_"))
    if ambient or (name.startswith("PILOTHOUSE_") and not name.startswith("PILOTHOUSE_TEST_")):
        del os.environ[name]
os.environ.update(
    KUBECONFIG="/nonexistent/kubeconfig",
    CLOUDSDK_CONFIG="/nonexistent/gcloud",
    GOOGLE_APPLICATION_CREDENTIALS="/nonexistent/credentials.json",
    PILOTHOUSE_SITE=os.devnull,
    NO_GCE_CHECK="true",
    HF_ENDPOINT="http://127.0.0.1:9",
    GOGC="400",  # Helm spends a fifth of each render collecting garbage otherwise
    NO_PROXY="127.0.0.1,localhost",
    PATH=os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]]),
    PYTHONPATH=os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
    # Fewer page faults, which are slow on a virtual machine: malloc takes memory in large pieces, and keeps it.
    GLIBC_TUNABLES=":".join(f"glibc.malloc.{each}" for each in MALLOC),
    PIP_NO_INDEX="1",  # the data stage asks pip for a faster tokenizer
    OPENBLAS_NUM_THREADS="1",  # or each import of numpy starts threads that spin
)
gc.set_threshold(100_000)  # as in support/startup

# These files take half a minute or more. One that started last would leave the other worker idle.
LONG = (
    *("test_soak", "test_what_is_skipped", "test_whole_programme"),
    *("test_real_training", "test_real_faults", "test_matrix_training", "test_smoke_training", "test_matrix_cluster"),
    *("test_real_checkpoints", "test_smoke_own_model", "test_real_probe", "test_endings", "test_restart_rules"),
    *("test_what_is_learnt", "test_what_is_saved", "test_what_is_proved", "test_what_is_read", "test_final_configs"),
)
# `make test-quick` leaves out these files, the tests that need the API server, and single ones that are marked slow.
SLOW = {
    *LONG,
    # They run torch.
    *("test_diagnose_local_runs", "test_finetune_locally", "test_nemo2_for_real"),
    *("test_real_artifacts", "test_what_is_scored", "test_run", "test_checksums"),
    *("test_one_curve", "test_profile_command"),
    # They run pods or servers.
    *("test_doctor_command", "test_hub", "test_matrix_scripts", "test_supervisor"),
    # They render, build or parse a great deal.
    *("test_bridge_options", "test_finetune_names_in_wheels", "test_gpu_recipes_values", "test_packaging"),
    *("test_data_blend", "test_headline_run", "test_own_work_in_chart", "test_plan_suggestions"),
    "test_stages_in_chart",
}


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests that are too slow for every change")


def pytest_ignore_collect(collection_path, config):
    """Some of them import torch, which takes seconds."""
    return (config.option.markexpr == "not slow" and collection_path.stem in SLOW) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.stem not in LONG)
    for item in items:
        if item.path.stem in SLOW or "apiserver" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("thorough") and not config.option.thorough:
            item.add_marker(pytest.mark.skip(reason="too slow for every change: `make test-all` runs it"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks torch, transformers and thousands of tests


@pytest.fixture(scope="session", autouse=True)
def _shortcuts(tmp_path_factory):
    from support import shortcuts

    with pytest.MonkeyPatch.context() as patch:
        shortcuts.leave_out_the_runtime(patch, tmp_path_factory.mktemp("chart"))
        shortcuts.share_the_runtimes_bytecode(patch, tmp_path_factory.mktemp("bytecode"))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def whole_chart(monkeypatch):
    """For a test of the runtime's ConfigMaps or of a release's size. Other renders and installs have a stub for it."""
    from pilothouse.paths import CHART

    monkeypatch.setattr("pilothouse.clients.helm.CHART", CHART)


@pytest.fixture(scope="session")
def upstream():
    """Finds a file or folder that we may not commit, and skips the test if it is missing."""

    def find(name):
        path = Path(os.environ.get("PILOTHOUSE_TEST_DATA") or "/nonexistent", name)
        if not path.exists():
            pytest.skip(f"needs {name} in PILOTHOUSE_TEST_DATA, as it is not ours to ship")
        return path

    return find


@pytest.fixture(scope="session")
def apiserver(tmp_path_factory):
    """A real kube-apiserver and etcd with the CRDs, shared by all tests. It runs no controllers."""
    with ApiServer(tmp_path_factory.mktemp("apiserver")) as server:
        yield server


@pytest.fixture
def namespace(apiserver):
    return apiserver.new_namespace()
