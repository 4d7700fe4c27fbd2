"""Stand-ins for what the test API server lacks: the controllers' writes."""

import copy
import dataclasses
import functools
import itertools
import subprocess
import time

from pilothouse.clients import helm
from pilothouse.cluster.doctor.access_checks import jobs_of
from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import render
from pilothouse_pod.records import chain
from support.apiserver import KUEUE
from support.commands import cli

NOW = "2026-01-01T00:00:00Z"
JOBSET = "jobset.sigs.k8s.io/"
JOBSETS = "jobset.x-k8s.io/v1alpha2"


def conditions(**states):
    """Type=(status, reason, message), with the last two optional."""
    rows = ((kind, *state, "Set", "")[:4] for kind, state in states.items())
    return [
        {"type": kind, "status": str(status), "reason": reason, "message": message, "lastTransitionTime": NOW}
        for kind, status, reason, message in rows
    ]


def step_line(step, seconds=62.53, loss=2.5, total=50):
    return (
        f" [2026-01-01 00:00:00] iteration {step:8}/{total:8} | consumed samples: {step * 1536} | "
        f"elapsed time per iteration (ms): {seconds * 1000:.1f} | global batch size: 1536 | lm loss: {loss:.6E} |"
    )


@functools.cache
def rendered(*sets, recipe=None):
    return render(dataclasses.replace(request_for(recipe, None), name="x").with_set(*sets))


def install_another_chart(name, kubeconfig, namespace, folder):
    (chart := folder / "database").mkdir()
    (chart / "Chart.yaml").write_text("apiVersion: v2\nname: database\nversion: 1.0.0\n")
    command = [helm.executable(), "install", name, chart, "-n", namespace, "--kubeconfig", kubeconfig]
    subprocess.run(command, check=True, capture_output=True)


def as_one_jobset(manifests):
    """The same stages as the first release installed them: replicated jobs of one JobSet."""
    jobset = copy.deepcopy(manifests.jobset)
    jobset["spec"]["replicatedJobs"] = [each["spec"]["replicatedJobs"][0] for each in manifests.jobsets]
    jobset["spec"].pop("suspend", None)
    for key in (chain.CHAIN, chain.GATE):
        del jobset["metadata"]["annotations"][key]
    return jobset


class FakeRun:
    """The chart's objects for a release `x`, and whatever the controllers would add to them.

    `jobset`, `uid` and `workload` are those of the JobSet `x`. In a chain, `begin` makes them those of another stage.
    """

    def __init__(self, api, namespace, manifests, kueue=KUEUE, create=True, jobsets=None):
        self.api, self.namespace, self.kueue, self.restarts = api, namespace, kueue, 0
        self.kubeconfig = api.kubeconfig
        if create:
            settings = [each for each in manifests.of_kind("ConfigMap") if each["metadata"]["name"] == "x-run"]
            for document in (*settings, *(jobsets or manifests.jobsets)):
                self.create(document)
        stored = {each["metadata"]["name"]: each for each in api.items(JOBSETS, "JobSet", namespace)}
        self.jobsets, self.jobs, self.workloads = {}, {}, {}  # the first two by stage
        for jobset in jobsets or manifests.jobsets:
            for stage, job in zip(jobset["spec"]["replicatedJobs"], jobs_of(jobset), strict=True):
                self.jobsets[stage["name"]], self.jobs[stage["name"]] = stored[jobset["metadata"]["name"]], job
        self.turn_to(manifests.run.training_stage.name)

    @property
    def workload(self):
        return self.workloads.get(self.jobset["metadata"]["name"])

    def turn_to(self, stage):
        self.jobset, self.restarts = self.jobsets[stage], 0
        self.uid = self.jobset["metadata"]["uid"]

    def complete_before(self, stage):
        for earlier in itertools.takewhile(stage.__ne__, self.jobsets):
            self.turn_to(earlier)
            self.open_gate()
            self.end()
        self.turn_to(stage)

    def open_gate(self):
        self.patch(self.jobset, metadata={"annotations": {chain.GATE: None}}, spec={"suspend": False})

    def begin(self, stage):
        """The earlier stages of a chain have completed, and this one is let in."""
        self.complete_before(stage)
        self.open_gate()
        if chain.QUEUE in self.jobset["metadata"]["labels"]:
            self.admit()

    def cli(self, *words):
        return cli(*words, "-n", self.namespace, "--kubeconfig", self.kubeconfig)

    def status(self):
        return self.cli("status", "x", "--json").json

    def create(self, document, status=None):
        made = self.api.create({**document, "metadata": {**document["metadata"], "namespace": self.namespace}})
        return self.patch(made, status=status) if status else made

    def path(self, document):
        return (
            f"{self.api.path(document['apiVersion'], document['kind'], self.namespace)}/{document['metadata']['name']}"
        )

    def read(self, document):
        return self.api.call("GET", self.path(document))

    def patch(self, document, **change):
        return self.api.call("PATCH", self.path(document) + ("/status" if "status" in change else ""), change)

    def remove(self, document):
        self.api.call("DELETE", self.path(document) + "?gracePeriodSeconds=0&propagationPolicy=Background")

    def queue(self, **states):
        if not self.workload:
            template = {"spec": {"containers": [{"name": "workload", "image": "image"}]}}
            name = self.jobset["metadata"]["name"]
            metadata = {"name": f"jobset-{name}-1a2b3", "labels": {"kueue.x-k8s.io/job-uid": self.uid}}
            spec = {"queueName": "a4x", "podSets": [{"name": "workload", "count": 1, "template": template}]}
            spec["active"] = True  # Kueue's default, which the tests lack without its CRD
            self.workloads[name] = self.create(
                {"apiVersion": self.kueue, "kind": "Workload", "metadata": metadata, "spec": spec}
            )
        self.patch(self.workload, status={"conditions": conditions(**states)})

    def admit(self):
        self.queue(QuotaReserved=[True], Admitted=[True])

    def stages(self, **counts):
        """stage="ready", "succeeded" and so on."""
        zero = dict.fromkeys(("active", "failed", "ready", "succeeded", "suspended"), 0)
        statuses = [{"name": name, **zero, field: 1} for name, field in counts.items()]
        self.patch(self.jobset, status={"restarts": self.restarts, "replicatedJobsStatus": statuses})

    def end(self, state="Completed", reason="AllJobsCompleted"):
        self.patch(self.jobset, status={"terminalState": state, "conditions": conditions(**{state: [True, reason]})})

    def labels(self, stage):
        own = {
            "jobset-name": self.jobset["metadata"]["name"],
            "jobset-uid": self.uid,
            "replicatedjob-name": stage,
            "restart-attempt": self.restarts,
        }
        return {JOBSET + key: str(value) for key, value in own.items()}

    def job(self, ready, stage="workload"):
        job = self.jobs[stage]
        status = {"active": job["spec"]["parallelism"], "ready": ready, "startTime": NOW}
        return self.create({**job, "metadata": {**job["metadata"], "labels": self.labels(stage)}}, status)

    def pod(self, index, phase="Running", stage="workload", state=None, init=None, **status):
        template = copy.deepcopy(self.jobs[stage]["spec"]["template"])
        labels = self.labels(stage) | {"batch.kubernetes.io/job-completion-index": str(index)}
        name = f"{self.jobs[stage]['metadata']['name']}-{index}-r{self.restarts}"
        metadata = {**template["metadata"], "name": name, "labels": labels}
        spec = {**template["spec"], "nodeName": f"node-{index}"}
        usual = {"running": {}} if phase == "Running" else {"waiting": {"reason": "PodInitializing"}}
        for field, name, its in (
            ("container", "workload", state or usual),
            ("initContainer", "nccl-plugin-installer", init),
        ):
            if its:
                entry = {"name": name, "image": f"{name}:1", "imageID": "", "ready": False, "restartCount": 0}
                status[f"{field}Statuses"] = [entry | {"state": its}]
        return self.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, status | {"phase": phase}
        )

    def warn(self, about, reason, message):
        involved = {"kind": about["kind"], **{key: about["metadata"][key] for key in ("name", "namespace", "uid")}}
        event = {"involvedObject": involved, "type": "Warning", "reason": reason, "message": message}
        self.create({"apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "event-"}, **event})

    def as_viewer(self, *rules):
        """Go on as a user who may only get and list these (group, resource) pairs."""
        api = "rbac.authorization.k8s.io"
        allowed = [{"apiGroups": [group], "resources": [name], "verbs": ["get", "list"]} for group, name in rules]
        self.create({"apiVersion": f"{api}/v1", "kind": "Role", "metadata": {"name": "r"}, "rules": allowed})
        binding = {
            "roleRef": {"apiGroup": api, "kind": "Role", "name": "r"},
            "subjects": [{"kind": "User", "name": "viewer"}],
        }
        self.create({"apiVersion": f"{api}/v1", "kind": "RoleBinding", "metadata": {"name": "r"}, **binding})
        wait_for_access(self.api, namespace=self.namespace, group=rules[0][0], resource=rules[0][1])
        self.kubeconfig = self.api.kubeconfig_for("viewer")


def wait_for_access(api, **attributes):
    """The authoriser learns of a new binding a moment after it is stored."""
    review = {"spec": {"user": "viewer", "resourceAttributes": {"verb": "get", **attributes}}}
    while not api.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]:
        time.sleep(0.02)


def script(proxy, *acts):
    """Play one act each time the command opens a watch, and then wake the command. Returns the acts not yet played."""
    left = list(acts)

    def intercept(path, query):
        if "watch" not in query:
            return None
        if not left:  # the command should have ended; make it fail now and not at the test's timeout
            proxy.intercept = lambda path, query: (401, {})
            return 401, {}
        left.pop(0)()
        return 200, {"type": "MODIFIED", "object": {"metadata": {"resourceVersion": "new"}}}

    proxy.intercept = intercept
    return left
