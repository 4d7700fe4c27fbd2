"""A real kube-apiserver and etcd on loopback."""

import datetime
import functools
import ipaddress
import itertools
import json
import os
import secrets
import ssl
import subprocess
import time
from pathlib import Path

import urllib3
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support import ROOT
from support.commands import free_port

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
AGGREGATED_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
KUEUE = "kueue.x-k8s.io/v1beta2"
CUSTOM_KINDS = {
    "JobSet": ("jobset.x-k8s.io/v1alpha2", "jobsets", "Namespaced"),
    "ComputeDomain": ("resource.nvidia.com/v1beta1", "computedomains", "Namespaced"),
    "PodMonitoring": ("monitoring.googleapis.com/v1", "podmonitorings", "Namespaced"),
    "Rules": ("monitoring.googleapis.com/v1", "rules", "Namespaced"),
    "Workload": (KUEUE, "workloads", "Namespaced"),
    "LocalQueue": (KUEUE, "localqueues", "Namespaced"),
    "ClusterQueue": (KUEUE, "clusterqueues", "Cluster"),
    "ResourceFlavor": (KUEUE, "resourceflavors", "Cluster"),
    "Topology": (KUEUE, "topologies", "Cluster"),
    "WorkloadPriorityClass": (KUEUE, "workloadpriorityclasses", "Cluster"),
}


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


def open_crd(kind, api_version, plural, scope):
    """A definition that accepts any content."""
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
    return {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [served]},
    }


def definition(kind):
    """Upstream's CRD where PILOTHOUSE_TEST_DATA has it, else an open one."""
    api_version, plural, scope = CUSTOM_KINDS[kind]
    path = Path(
        os.environ.get("PILOTHOUSE_TEST_DATA", "/nonexistent"), "crds", f"{api_version.split('/')[0]}_{plural}.yaml"
    )
    return (
        yaml.load(path.read_text(), yaml.CSafeLoader) if path.exists() else open_crd(kind, api_version, plural, scope)
    )


class ApiServer:
    """`kubeconfig` is the administrator's. `kubeconfig_for("viewer")` has no rights until a test binds some."""

    def __init__(self, folder, kinds=tuple(CUSTOM_KINDS)):
        self.folder, self.kinds = Path(folder), kinds
        self.url = f"https://127.0.0.1:{free_port()}"
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", "viewer")}
        self.processes = []
        self.numbers = itertools.count()

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.kill()
            process.wait()

    def _start(self):
        folder = self.folder
        self._write_certificate()
        self.tls = ssl.create_default_context(cafile=folder / "tls.crt")
        # Connections are kept, as a handshake costs more than most calls.
        self.pool = urllib3.PoolManager(ssl_context=self.tls, maxsize=4, retries=False, timeout=60)
        (folder / "tokens.csv").write_text(
            f"{self.tokens['admin']},admin,admin,system:masters\n{self.tokens['viewer']},viewer,viewer\n"
        )
        client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._spawn(
            "etcd",
            f"--data-dir={folder}/etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={client}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.url.rsplit(':', 1)[1]}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={folder}/tls.crt",
            f"--tls-private-key-file={folder}/tls.key",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={folder}/tls.key",
            f"--service-account-signing-key-file={folder}/tls.key",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--allow-privileged=true",
            # No controller makes service accounts or clears the taints of a new node.
            "--disable-admission-plugins=TaintNodesByCondition,ServiceAccount",
        )
        self.wait_for("/readyz")
        self.wait_for("/api/v1/namespaces/default")
        for kind in self.kinds:
            self.call("POST", CRDS, definition(kind))
        for kind in self.kinds:
            self.wait_for_kind(*CUSTOM_KINDS[kind][:2])
        self.kubeconfig = self.kubeconfig_for("admin")

    def _spawn(self, program, *arguments):
        with (self.folder / f"{program}.log").open("w") as log:
            self.processes.append(subprocess.Popen([ROOT / ".tools/bin" / program, *arguments], stdout=log, stderr=log))

    def _write_certificate(self):
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name.from_rfc4514_string("CN=loopback")
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
            .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        (self.folder / "tls.crt").write_bytes(certificate.public_bytes(pem))
        (self.folder / "tls.key").write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
        )

    def kubeconfig_for(self, user, server=None):
        path = self.folder / f"kubeconfig-{user}-{next(self.numbers)}"
        cluster = {"server": server or self.url, "certificate-authority": str(self.folder / "tls.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self.tokens[user]}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
        }
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def wait_for(self, path, containing="", accept="*/*"):
        deadline, error = time.monotonic() + 120, None
        while time.monotonic() < deadline and all(process.poll() is None for process in self.processes):
            try:
                if containing in str(self.call("GET", path, accept=accept)):
                    return
            except (urllib3.exceptions.HTTPError, ApiError) as caught:
                error = caught
            time.sleep(0.1)
        raise RuntimeError(f"no {path}: {(self.folder / 'kube-apiserver.log').read_text()[-2000:]}") from error

    def wait_for_kind(self, api_version, plural):
        """A new kind is served before discovery lists it, and clients read discovery in two forms."""
        self.wait_for(f"/apis/{api_version}/{plural}")
        self.wait_for(f"/apis/{api_version}", repr(plural))
        self.wait_for("/apis", repr(plural), accept=AGGREGATED_DISCOVERY)

    def call(self, method, path, body=None, accept="*/*"):
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.tokens['admin']}", "Content-Type": content_type, "Accept": accept}
        data = None if body is None else json.dumps(body, default=str).encode()
        response = self.pool.request(method, self.url + path, body=data, headers=headers)
        if response.status >= 300:
            raise ApiError(response.status, response.data.decode())
        return response.json() if "json" in response.headers["Content-Type"] else response.data

    @functools.cache  # noqa: B019  (the server lives as long as the tests)
    def _resource(self, api_version, kind):
        base = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
        found = next(r for r in self.call("GET", base)["resources"] if r["kind"] == kind and "/" not in r["name"])
        return base, found["name"], found["namespaced"]

    def path(self, api_version, kind, namespace="default"):
        base, plural, namespaced = self._resource(api_version, kind)
        return f"{base}/namespaces/{namespace}/{plural}" if namespaced else f"{base}/{plural}"

    def create(self, document, namespace=None, dry_run=False):
        """Create an object with strict field validation."""
        namespace = namespace or document["metadata"].get("namespace", "default")
        query = "?fieldValidation=Strict" + ("&dryRun=All" if dry_run else "")
        return self.call("POST", self.path(document["apiVersion"], document["kind"], namespace) + query, document)

    def items(self, api_version, kind, namespace="default"):
        return self.call("GET", self.path(api_version, kind, namespace))["items"]

    def new_namespace(self):
        name = f"test-{next(self.numbers)}"
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        return name

    def validate(self, rendered):
        """Dry-run every rendered object, and each Job template as a Job, which nothing checks inside a JobSet."""
        for document in rendered.objects:
            self.create(document, dry_run=True)
        for jobset in rendered.jobsets:
            for job in jobset["spec"]["replicatedJobs"]:
                name = f"{jobset['metadata']['name']}-{job['name']}-0"
                metadata, spec = {"name": name, "namespace": rendered.run.namespace}, job["template"]["spec"]
                self.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}, dry_run=True)
