"""`pilothouse update` on a real cluster with JobSet and Kueue, while another run waits. `make e2e` runs this."""

import re
import time

import pytest
from e2e_rig import KUBECONFIG, Run, Site, until
from test_chain import Chain, gpu_nodes, helm

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube_kinds import condition, name_of

pytestmark = [pytest.mark.skipif(not KUBECONFIG, reason="needs a cluster: run `make e2e`"), pytest.mark.timeout(7200)]


def steps_of_this_attempt(run):
    """Each with its learning rate."""
    pods = run.pods()
    log = b"\n".join(run.site.cluster.log(name_of(pods[max(pods)]), "workload")).decode() if pods else ""
    return [(int(step), float(rate)) for step, rate in re.findall(r"iteration +(\d+)/.*learning rate: (\S+)", log)]


def test_a_run_keeps_its_nodes_through_every_kind_of_update_while_a_rival_waits(tmp_path):
    site = Site()
    with site.cleanup:
        stages = ("training.task=sft", "training.export.enabled=true")
        run = Run(site, "update", tmp_path, *stages, "workload.gpus=4", "training.steps=5000")
        run.until_saved()
        # It fits only when the run has let go of its node.
        everything = sum(int(node["status"]["allocatable"]["nvidia.com/gpu"]) for node in gpu_nodes(site))
        rival = Run(site, "rival", tmp_path, f"workload.gpus={everything}")
        until(lambda: rival.status()["phase"] == "queued", "the rival to wait")

        def update(*words):
            """Returns its JSON, and the rate at which the run then trains."""
            reached, began = run.status()["step"], time.monotonic()
            result = site.cli("update", run.name, *words, "--json")
            assert result.code == 0, result.err
            returned = time.monotonic()
            step, rate = run.until(lambda: steps_of_this_attempt(run), "a step")[0]
            print(
                f"\n{words} took {returned - began:.0f} s, and a step came {time.monotonic() - returned:.0f} s later."
            )
            assert step > reached
            # Had it been let in for a moment, it would have this condition as false.
            assert not any(condition(Chain.workload(rival), "Admitted", status) for status in ("True", "False"))
            return result.json, rate

        # A variable is a part of the pods' specification, as the image is, and needs no second image.
        done, _ = update("--set", "workload.envs[0].name=CHANGED,workload.envs[0].value=yes")
        assert (done["in_place"], done["keeps_nodes"], run.status()["stages"]) == (False, True, ["train", "export"])
        update("--undo")

        admitted = condition(Chain.workload(run), "Admitted")
        done, rate = update("--set", "training.learningRate=2e-5,training.minLearningRate=2e-5,training.warmupSteps=0")
        assert (done["in_place"], rate, condition(Chain.workload(run), "Admitted")) == (True, 2e-5, admitted)

        assert helm("uninstall", run.name).returncode == 0
        until(lambda: condition(Chain.workload(rival), "Admitted"), "the rival to get the nodes at last", 300)

        def left():
            found = (
                each for kind in (kinds.WORKLOAD, kinds.JOB, kinds.CONFIG_MAP) for each in site.cluster.items(kind)
            )
            return [name for name in map(name_of, found) if run.name in name]

        until(lambda: not left(), "its spare Workloads to go", 120)
