"""A real API server without controllers, on which a test ends the JobSets and writes their artifacts."""

import time

from matrix_files import step_line

from pilothouse.clients.request import Target
from pilothouse.values.rendering import run_of
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import Exit, Start, StartId, timestamp
from support.commands import cli

JOBSETS = ("jobset.x-k8s.io/v1alpha2", "JobSet")


class Cluster:
    """Each time the command would sleep, `on_wait` gets the names of the JobSets that have not ended."""

    def __init__(self, apiserver, namespace, folder):
        self.api, self.namespace, self.out = apiserver, namespace, folder / "out"
        self.options = ["--kubeconfig", apiserver.kubeconfig, "-n", namespace, "--out", self.out]
        self.target = Target(kubeconfig=apiserver.kubeconfig, namespace=namespace)
        self.on_wait = lambda names: self.end(names[0])
        self.uids, self.most = set(), 0

    def jobsets(self):
        return {item["metadata"]["name"]: item for item in self.api.items(*JOBSETS, self.namespace)}

    def wait(self):
        found = self.jobsets()
        self.uids |= {item["metadata"]["uid"] for item in found.values()}
        self.most = max(self.most, len(found))
        self.on_wait([name for name, item in found.items() if not item.get("status")])

    def end(self, name, state="Completed"):
        now = "2026-01-01T00:00:00Z"
        condition = {"type": state, "status": "True", "reason": "Test", "message": "by hand", "lastTransitionTime": now}
        status = {"terminalState": state, "conditions": [condition]}
        self.api.call("PATCH", f"{self.api.path(*JOBSETS, self.namespace)}/{name}/status", {"status": status})

    def resolved(self, name):
        return run_of(self.api.call("GET", f"/api/v1/namespaces/{self.namespace}/configmaps/{name}-run"))

    def run(self, path, *options):
        return cli("matrix", "run", path, *self.options, "--json", "--skip-checks", *options)

    def leftovers(self):
        kinds = (JOBSETS, ("v1", "ConfigMap"), ("v1", "Secret"))
        return [item["metadata"]["name"] for kind in kinds for item in self.api.items(*kind, self.namespace)]


def publish(bucket, run, steps, step_ms, first_loss=10):
    """The artifacts that the run's last pod would leave."""
    at = time.time()
    start = Start(pod="pod", node="node", stage="workload", index=run.nodes - 1, started_at=at, run=run)
    lines = {step: step_line(step, first_loss - step / 10, step_ms, run.steps) for step in steps}
    log = "".join(f"{timestamp(at + step)} {line}\n" for step, line in lines.items())
    ended = Exit(outcome="succeeded", code=0, finished_at=at + run.steps + 1)
    upload(bucket, start, ended, log)


def upload(bucket, start, ended, log=None):
    pod = StartId(start.started_at, start.stage, start.index, "a", "b").folder
    folder = f"{start.run.artifacts.url.removeprefix('gs://runs/')}/{pod}"
    files = {"start.json": jsonform.dump(start), "log-000000.txt": log, "exit.json": jsonform.dump(ended)}
    for name, data in files.items():
        if data is not None:
            bucket.blob(f"{folder}/{name}").upload_from_string(data)


def interrupt(names):
    raise KeyboardInterrupt
