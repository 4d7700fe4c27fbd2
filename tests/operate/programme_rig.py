"""A programme `x` on the test API server. The tests act for its controller, Kueue and the pods."""

import dataclasses
import json
from types import SimpleNamespace

from operate_rig import FakeRun, conditions

from pilothouse.clients import kube
from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube_kinds import name_of
from pilothouse.clients.request import Request, Target
from pilothouse.clients.storage import open_storage
from pilothouse.values.rendering import render_all
from pilothouse_pod.records import chain
from pilothouse_pod.spec import identity
from pilothouse_pod.supervisor.checks import same_run
from support.checkpoint_folders import Trained

FILE = {
    "queue": "a4x",
    "artifacts": {"bucket": "logs"},
    "workload": {"gpus": 4},
    "training": {"engine": "smoke", "schedule": "wsd", "learningRate": 0.001, "minLearningRate": 0},
    "phases": [
        {"name": "main", "training": {"steps": 1000}},
        {"name": "anneal", "training": {"steps": 200, "decay": 1}},
        {"name": "long", "inherit": "weights", "training": {"steps": 50, "learningRate": 0.0001}},
    ],
}


class Programme(FakeRun):
    def __init__(self, api, namespace, folder, monkeypatch):
        self.api, self.namespace, self.kubeconfig, self.folder = api, namespace, api.kubeconfig, folder
        self.target = Target(kubeconfig=api.kubeconfig, namespace=namespace)
        self.cluster = kube.connect(self.target)
        self.values = json.loads(json.dumps(FILE))

        def bucket(url):
            (path := folder / url.removeprefix("gs://")).mkdir(parents=True, exist_ok=True)
            return open_storage(path)

        for module in ("status.checkpoints", "releases.earlier_run"):
            monkeypatch.setattr(f"pilothouse.{module}.open_storage", bucket)

    @property
    def file(self):
        (path := self.folder / "programme.yaml").write_text(json.dumps(self.values))
        return path

    def deploy(self, *words):
        return self.cli("deploy", self.file, "--name", "x", *words)

    def runs(self):
        request = Request(name="x", namespace=self.namespace).with_values(self.values)
        return {part.run.phase.name: part.run for part in render_all(request)}

    def train(self, run, *steps):
        """Leaves in its folder what its pods would."""
        trained = Trained(self.folder / run.checkpoint.url.removeprefix("gs://"))
        checkpoint = dataclasses.replace(run.checkpoint, folder=str(trained.folder), load_from="")
        trained.run = dataclasses.replace(run, checkpoint=checkpoint)
        trained.begin()
        inputs = identity.inputs_of(run)
        if run.phase.parent:
            phase = dataclasses.replace(
                run.phase, parent_folder=trained.folder.parents[1] / run.phase.parent / "checkpoints"
            )
            pod = SimpleNamespace(run=dataclasses.replace(run, phase=phase), stage=run.training_stage, jobset_uid="one")
            inputs[identity.PARENT] = same_run._digests(pod)[identity.PARENT]
        trained.store.write(dataclasses.replace(trained.store.ledger(), inputs=inputs))
        return trained.save(*steps)

    def jobset_of(self, phase):
        return self.cluster.get(kinds.JOBSET, f"x-{phase}")

    def uids(self):
        return {name_of(each): each["metadata"]["uid"] for each in self.cluster.items(kinds.JOBSET)}

    def queue_all(self):
        """As Kueue does for each new JobSet."""
        for name, uid in self.uids().items():
            if not self.cluster.items(kinds.WORKLOAD, labels=f"kueue.x-k8s.io/job-uid={uid}"):
                template = {"spec": {"containers": [{"name": "workload", "image": "image"}]}}
                spec = {
                    "queueName": "a4x",
                    "active": True,
                    "podSets": [{"name": "w", "count": 1, "template": template}],
                }
                metadata = {"generateName": f"jobset-{name}-", "labels": {"kueue.x-k8s.io/job-uid": uid}}
                self.cluster.create(kinds.WORKLOAD, {"kind": "Workload", "metadata": metadata, "spec": spec})

    def workload_of(self, phase):
        uid = self.jobset_of(phase)["metadata"]["uid"]
        (found,) = self.cluster.items(kinds.WORKLOAD, labels=f"kueue.x-k8s.io/job-uid={uid}")
        return found

    def start(self, phase):
        jobset = self.patch(
            self.jobset_of(phase), metadata={"annotations": {chain.GATE: None}}, spec={"suspend": False}
        )
        self.patch(self.workload_of(phase), status={"conditions": conditions(QuotaReserved=[True], Admitted=[True])})
        counts = dict.fromkeys(("active", "failed", "succeeded", "suspended"), 0)
        self.patch(jobset, status={"replicatedJobsStatus": [{"name": "workload", "ready": 1, **counts}]})

    def finish(self, phase, state="Completed"):
        jobset = self.patch(self.jobset_of(phase), metadata={"annotations": {chain.GATE: None}})
        self.patch(jobset, status={"terminalState": state, "conditions": conditions(**{state: [True]})})

    def pod_of(self, phase):
        template = self.jobset_of(phase)["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
        labels = template["metadata"]["labels"] | {"jobset.sigs.k8s.io/jobset-name": f"x-{phase}"}
        metadata = {"name": f"x-{phase}-0", "labels": labels}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"] | {"nodeName": "n"}}
        return self.create(pod, {"phase": "Running"})
