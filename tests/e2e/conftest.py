import subprocess

import pytest
from e2e_rig import KUBECONFIG, NAMESPACE, Site, until

from pilothouse.clients.kube_kinds import dig
from pilothouse.paths import CHART
from support import ROOT


@pytest.fixture(scope="module", autouse=True)
def _real_runtime():
    """As `whole_chart` does for one test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pilothouse.clients.helm.CHART", CHART)
        yield


@pytest.fixture(scope="module")
def keeper():
    """The cluster's own, or else one for this namespace alone."""
    site = Site()
    helm = ["helm", "--kubeconfig", KUBECONFIG, "-n", NAMESPACE]
    if not site.keeper():
        site.cleanup.callback(subprocess.run, [*helm, "uninstall", "e2e-keeper"], check=True)
        values = f"namespaces={{{NAMESPACE}}}"
        subprocess.run([*helm, "install", "e2e-keeper", ROOT / "charts/keeper", "--set", values], check=True)
    until(lambda: dig(site.keeper(), "status", "availableReplicas"), "the keeper")
    yield
    site.cleanup.close()


@pytest.fixture
def site(keeper):
    site = Site()
    site.quarantined_before = site.quarantined()
    yield site
    site.cleanup.close()
    for node in site.quarantined() - site.quarantined_before:
        if "run e2e-" in site.node(node)["metadata"].get("annotations", {}).get("pilothouse/quarantine", ""):
            site.cli("nodes", "release", node)
