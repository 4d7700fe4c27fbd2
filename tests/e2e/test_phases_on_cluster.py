"""A programme from plain Helm, on a real cluster with JobSet and Kueue. `make e2e` runs this."""

import time

import pytest
from e2e_rig import FAULTS, KUBECONFIG, NAMESPACE, Run, Site, until
from test_chain import Chain, gpu_nodes, gpus_in_use

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube_kinds import condition, dig, name_of
from pilothouse.status.jobsets import is_completed
from pilothouse_keeper.objects import unix
from pilothouse_keeper.repairs import Write

pytestmark = [
    pytest.mark.skipif(not (KUBECONFIG and FAULTS), reason="needs a cluster whose nodes it may kill: run `make e2e`"),
    pytest.mark.timeout(7200),
]


class Phase(Chain):
    def __init__(self, programme, name):
        self.site, self.name = programme.site, f"{programme.name}-{name}"

    def jobset(self, suffix=""):
        return self.site.cluster.get(kinds.JOBSET, self.name + suffix)


def test_two_phases_of_different_sizes_hand_their_nodes_over_past_a_waiting_job(tmp_path):
    site = Site()
    with site.cleanup:
        everything = sum(int(node["status"]["allocatable"]["nvidia.com/gpu"]) for node in gpu_nodes(site))
        programme = Chain(
            site,
            "phases",
            f"training.steps=24,training.globalBatchSize={2 * everything * (everything - 4) // 4}",
            f"phases[0].name=big,phases[0].workload.gpus={everything},training.learningRate=1e-3,training.schedule=wsd",
            f"phases[1].name=small,phases[1].workload.gpus={everything - 4},phases[1].training.decay=1",
        )
        big, small = Phase(programme, "big"), Phase(programme, "small")
        big.until_in("train")
        rival = Run(site, "rival", tmp_path, f"workload.gpus={everything - 4}")
        until(lambda: is_completed(small.jobset("-data")), "the later phase's data")
        assert (is_completed(big.jobset()), gpus_in_use(site)) == (False, everything)

        small.until_in("train")
        assert not condition(Chain.workload(rival), "QuotaReserved")
        assert not condition(Chain.workload(rival), "Admitted", "False")  # nor was it let in and evicted
        assert gpus_in_use(site) == everything - 4
        site.delete(rival.name)
        until(lambda: is_completed(big.jobset()), "the first phase's end")
        ended = unix(condition(big.jobset(), "Completed")["lastTransitionTime"])
        until(small.pods, "the second phase's pods")
        print(f"\nThe second phase had a running pod {time.time() - ended:.0f} s after the first one's end.")

        until(lambda: "iteration       31/" in small.last_pods_log(), "a checkpoint of the second phase")
        site.cluster.send(Write("DELETE", kinds.POD, {}, NAMESPACE, name_of(small.pods()[1])))
        state = programme.until_finished()
        assert state["succeeded"], state["sentence"]
        assert [dig(each.jobset(), "status", "restarts", default=0) for each in (big, small)] == [0, 1]
        assert "a model of step 48" in site.cli("logs", small.name, "--stage", "export").out
