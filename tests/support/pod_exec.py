"""A release of two running pods on the API server, and a script in place of kubectl, for commands that enter a pod."""

from support import racks


def install_two_pods(apiserver, namespace, rendered):
    made = [
        apiserver.create({**each, "metadata": each["metadata"] | {"namespace": namespace}})
        for each in (rendered.jobset, *rendered.of_kind("ConfigMap"))
    ]
    for index in range(2):
        pod = racks.pod(f"node-{index}", index, 0, run=rendered.run.name, uid=made[0]["metadata"]["uid"])
        labels = pod["metadata"]["labels"] | {"jobset.sigs.k8s.io/replicatedjob-name": "workload"}
        apiserver.create({**pod, "metadata": {"name": f"pod-{index}", "labels": labels}}, namespace)
        apiserver.call("PATCH", f"/api/v1/namespaces/{namespace}/pods/pod-{index}/status", {"status": pod["status"]})


def replace_kubectl(script, folder, monkeypatch):
    kubectl = folder / "kubectl"
    kubectl.write_text(script)
    kubectl.chmod(0o755)
    monkeypatch.setattr("pilothouse.clients.kube_config.executable", lambda: str(kubectl))
