"""Whether the objects that the pods refer to exist: Secrets, ConfigMaps, PVCs, accounts and priority classes."""

import functools
from collections.abc import Callable
from dataclasses import replace

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import Kind, Object, dig, label, name_of
from pilothouse.cluster.doctor.access_checks import guarded
from pilothouse.status.findings import ADMIN_PAGE, Finding
from pilothouse.values import requirements
from pilothouse.values.rendering import Rendered
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.redaction import WEBHOOK


class ObjectChecks:
    def __init__(
        self, cluster: Cluster, rendered: Rendered, all_pods: list[requirements.PodSet], trainers: requirements.PodSet
    ) -> None:
        self.cluster, self.rendered, self.trainers = cluster, rendered, trainers
        self.all_pods = all_pods
        self.has_kueue = bool(cluster.version_of(kinds.LOCAL_QUEUE))

    def check(self) -> list[Finding]:
        spec, in_namespace = self.trainers.spec, f"-n {self.cluster.namespace}"
        secrets = requirements.references(self.all_pods, "secretKeyRef")
        findings = []
        for entry in spec.get("imagePullSecrets") or []:
            fix = f"kubectl create secret docker-registry {entry['name']} {in_namespace} --docker-server=..."
            findings += self._check_object("Secret", kinds.SECRET, entry["name"], fix)
        for noun, kind, verb, named in (
            ("Secret", kinds.SECRET, "secret generic", secrets),
            ("ConfigMap", kinds.CONFIG_MAP, "configmap", requirements.references(self.all_pods, "configMapKeyRef")),
        ):
            for name in sorted(named.keys() - set(map(name_of, self.rendered.of_kind(noun)))):
                files = " ".join(f"--from-file={key}=FILE" for key in sorted(named[name]))
                fix = f"kubectl create {verb} {name} {in_namespace} {files}"
                findings += self._check_object(noun, kind, name, fix, functools.partial(_check_keys, named[name]))
        findings += self._check_webhook()
        for name in requirements.claim_names(self.all_pods):
            fix = "create the claim, or correct its name under `volumes`"
            findings += self._check_object("PVC", kinds.PVC, name, fix, self._check_claim)
        name = spec.get("serviceAccountName", "")
        if name:
            fix = f"kubectl create serviceaccount {name} {in_namespace}, and give it the bucket as in {ADMIN_PAGE}"
            findings += self._check_object("service account", kinds.SERVICE_ACCOUNT, name, fix)
        name = spec.get("priorityClassName", "")
        if name:
            fix = "set workload.priorityClassName to one that `kubectl get priorityclasses` lists"
            findings += self._check_object("priority class", kinds.PRIORITY_CLASS, name, fix)
        name = label(self.rendered.jobset, "kueue.x-k8s.io/priority-class")
        if name and self.has_kueue:
            fix = "set priority to one that `kubectl get workloadpriorityclasses` lists"
            findings += self._check_object("workload priority class", kinds.WORKLOAD_PRIORITY, name, fix)
        return findings

    def _check_object(
        self, noun: str, kind: Kind, name: str, fix: str, inspect: Callable[[Object], Finding | None] = lambda _: None
    ) -> list[Finding]:
        """`inspect` gets the object if it exists, and may find something wrong with it."""
        check = noun.lower().replace(" ", "-")

        def run_check() -> list[Finding]:
            found = self.cluster.get(kind, name)
            if found:
                return [inspect(found) or Finding(check, "ok", f"{noun} {name} exists")]
            where = f" in namespace {self.cluster.namespace}" if kind.namespaced else ""
            return [Finding(check, "error", f"{noun} {name} does not exist{where}", fix)]

        return guarded(check, f"{noun} {name}", run_check)

    def _check_webhook(self) -> list[Finding]:
        """The pods start without the webhook's Secret, so a missing one is only a warning."""
        variable = next((each for each in self.trainers.spec["containers"][0]["env"] if each["name"] == WEBHOOK), None)
        reference = dig(variable, "valueFrom", "secretKeyRef", default={})
        if not reference.get("optional"):
            return []
        name, key = reference["name"], reference["key"]
        fix = f"kubectl create secret generic {name} -n {self.cluster.namespace} --from-file={key}=FILE"
        (finding,) = self._check_object("Secret", kinds.SECRET, name, fix, functools.partial(_check_keys, {key}))
        if finding.level == "error":
            finding = replace(finding, level="warning", message=f"no alerts will be sent: {finding.message}")
        return [finding]

    def _check_claim(self, claim: Object) -> Finding | None:
        modes = dig(claim, "spec", "accessModes", default=[])
        if self.trainers.count > 1 and not any(mode.endswith("Many") for mode in modes):
            message = f"PVC {name_of(claim)} mounts on one node, and the run has {counted(self.trainers.count, 'node')}"
            return Finding("pvc", "warning", message, "use a ReadWriteMany claim, or a bucket")
        phase = dig(claim, "status", "phase")
        if phase != "Bound":
            fix = f"nothing, if it binds on first use; otherwise see `kubectl describe pvc {name_of(claim)}`"
            return Finding("pvc", "warning", f"PVC {name_of(claim)} is {phase}, not Bound", fix)
        return None


def _check_keys(keys: set[str], found: Object) -> Finding | None:
    present = [*(found.get("data") or {}), *(found.get("binaryData") or {})]
    missing = sorted(keys.difference(present))
    if missing:
        has = ", ".join(present) or "none"
        message = f"{found['kind']} {name_of(found)} has no key {', '.join(missing)}; its keys: {has}"
        return Finding(found["kind"].lower(), "error", message, "add the key, or name one that it has, as NAME/KEY")
    return None
