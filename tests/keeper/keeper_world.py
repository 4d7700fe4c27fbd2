"""A cluster in memory, to which the keeper's decisions are applied. Node a2 is in rack a."""

from pilothouse_keeper import records
from pilothouse_keeper.decisions import Settings, decide_with_spares
from pilothouse_keeper.objects import NODE, WORKLOAD, name_of, stamp, unix
from pilothouse_keeper.runs import View
from pilothouse_keeper.spares import forecast_swap
from support import racks

GKE = "cloud.google.com/"
NOW = unix("2026-06-01T00:00:00Z")


def merge(target, patch):
    for key, value in patch.items():
        if value is None:
            target.pop(key, None)
        elif isinstance(value, dict):
            merge(target.setdefault(key, {}), value)
        else:
            target[key] = value


class World:
    def __init__(self, nodes="a0 a1 a2", on="a0 a1", queued=True, **pods):
        self.nodes = {name: racks.node(name) for name in nodes.split()}
        self.now, self.attempt, self.queued, self.options = NOW, -1, queued, pods
        self.pods, self.gone, self.others, self.other_workloads, self.repairs = [], [], [], [], []
        self.start(on)

    def start(self, on=""):
        """The next attempt."""
        self.on, self.attempt, self.now = on.split() or self.on, self.attempt + 1, self.now + 60
        self.pods = [
            racks.pod(name, i, self.now, attempt=self.attempt, **self.options) for i, name in enumerate(self.on)
        ]
        self.workloads = [racks.workload(self.on)] if self.queued else []
        return self

    def fail(self, cause, *blamed, after_s=60, **ending):
        """Each blamed node's pod blames itself, and the others the first of them."""
        self.now += after_s
        for pod, name in zip(self.pods, self.on, strict=True):
            pod["status"] = racks.failed(self.now, cause, name if name in blamed else blamed[0], **ending)
        return self

    def change(self, name, **patch):
        merge(self.nodes[name], patch)
        return self

    def kill(self, *names, ago_s=20):
        for name in names:
            self.change(name, status=racks.ready("Unknown", stamp(self.now - ago_s)))
        return self

    def view(self, **more):
        workloads = self.workloads + self.other_workloads
        return View(nodes=self.nodes, pods=self.pods, gone=self.gone, workloads=workloads, **more)

    def decide(self, **settings):
        return decide_with_spares(self.view(), Settings(**settings), self.now, self.pods_on)

    def forecast(self, name):
        view = self.view(other_pods=self.others)
        return forecast_swap(view, view.runs[0], name, self.now)

    def pods_on(self, name):
        return [pod for pod in self.others if pod["spec"]["nodeName"] == name]

    def settle(self, **settings):
        """What it does, and then what it explains. It must come to rest."""
        done = []
        while first := next((repair for repair in self.decide(**settings) if repair.writes), None):
            done.append(first)
            assert len(done) < 50
            for write in first.writes:
                self.apply(write)
        self.repairs = [repair for repair in done + self.decide(**settings) if repair.reason != "FailedFirst"]
        return [f"{repair.reason} {name_of(repair.node)}" for repair in self.repairs]

    def apply(self, write):
        if write.kind == NODE:
            return merge(self.nodes[write.name], write.body)
        if write.kind == WORKLOAD and write.method == "DELETE":
            return self.workloads.clear()
        if write.kind == WORKLOAD:
            return merge(self.workloads[0], write.body)
        pod = next(pod for pod in self.pods if name_of(pod) == write.name)
        if write.body.get("gracePeriodSeconds") == 0:
            return self.pods.remove(pod)
        deleted = {"metadata": {"deletionTimestamp": stamp(self.now + 900), "deletionGracePeriodSeconds": 900}}
        return merge(pod, deleted if write.method == "DELETE" else write.body)

    @property
    def quarantined(self):
        return [name for name, node in self.nodes.items() if records.is_quarantined(node)]
