"""Whether the pods may use their buckets, and what deleted checkpoints cost there."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from pilothouse.clients.bucket_policy import BucketPolicy
from pilothouse.clients.kube_kinds import Object, dig
from pilothouse.status.findings import ADMIN_PAGE, Finding
from pilothouse.values.requirements import PodSet
from pilothouse_pod.spec.run import Run

GCS_DRIVER = "gcsfuse.csi.storage.gke.io"
LINK = "iam.gke.io/gcp-service-account"
DOLLARS_PER_GB_MONTH = 0.02  # the list price of regional standard storage
_WRITERS = {
    f"roles/storage.{role}"
    for role in ("objectUser", "objectAdmin", "admin", "legacyBucketWriter", "legacyBucketOwner")
}
_READERS = {*_WRITERS, "roles/storage.objectViewer"}


@dataclass(frozen=True, kw_only=True)
class Use:
    """A bucket as one stage mounts it."""

    bucket: str
    writes: bool
    checkpoints: bool
    host_network: bool
    as_node: bool


@dataclass(frozen=True, kw_only=True)
class Account:
    """The pods' Kubernetes service account."""

    namespace: str
    name: str
    project: str = ""  # the cluster's, if it is known
    linked: str = ""  # the Google service account that it acts as, off the host network

    @property
    def principal(self) -> str:
        """For a shell."""
        project = self.project or "PROJECT"
        number = f"$(gcloud projects describe {project} --format='value(projectNumber)')"
        pool = f"iam.googleapis.com/projects/{number}/locations/global/workloadIdentityPools/{project}.svc.id.goog"
        return f"principal://{pool}/subject/ns/{self.namespace}/sa/{self.name}"

    def is_among(self, member: str) -> bool:
        pool = (re.escape(self.project) or "[^/]+") + r"\.svc\.id\.goog"
        namespace, name = re.escape(self.namespace), re.escape(self.name)
        sets = rf"subject/ns/{namespace}/sa/{name}|namespace/{namespace}|kubernetes\.cluster/.+|\*"
        return bool(
            re.fullmatch(rf"principal(Set)?:.*/{pool}/({sets})|serviceAccount:{pool}\[{namespace}/{name}]", member)
        )


def project_of(context: str, nodes: list[Object]) -> str:
    """A node's provider is gce://PROJECT/ZONE/NAME, and gcloud names a context gke_PROJECT_LOCATION_CLUSTER."""
    texts = [*(dig(node, "spec", "providerID", default="") for node in nodes[:1]), context]
    found = (re.match(r"(?:gce://|gke_)([a-z][-a-z0-9]+)[/_]", text) for text in texts)
    return next((match[1] for match in found if match), "")


def uses(run: Run, pods: PodSet, claimed: Mapping[str, Object]) -> Iterator[Use]:
    """`claimed` has the `csi` settings of the volume behind each claim."""
    mounts = {mount["name"]: mount for mount in pods.spec["containers"][0]["volumeMounts"]}
    folders = (
        run.artifacts.folder,
        run.checkpoint.folder,
        run.finetune.folder,
        run.export.folder,
        run.data.index_folder,
    )

    def mount_of(folder: str) -> str:
        holding = [name for name, mount in mounts.items() if PurePosixPath(folder).is_relative_to(mount["mountPath"])]
        return max(holding, key=lambda name: len(mounts[name]["mountPath"]), default="")

    for volume in pods.spec["volumes"]:
        csi = volume.get("csi") or claimed.get(dig(volume, "persistentVolumeClaim", "claimName", default=""), {})
        if csi.get("driver") == GCS_DRIVER:
            attributes, host = csi.get("volumeAttributes") or {}, bool(pods.spec.get("hostNetwork"))
            yield Use(
                bucket=(csi.get("volumeHandle") or attributes["bucketName"]).partition(":")[0],
                writes=volume["name"] in map(mount_of, folders),
                checkpoints=volume["name"] == mount_of(run.checkpoint.folder),
                host_network=host,
                as_node=host and attributes.get("hostNetworkPodKSA") != "true",
            )


def check_grant(use: Use, account: Account, policy: BucketPolicy) -> Finding:
    """Never an error: a grant on the project, which is not read, would do as well."""
    url, verb = f"gs://{use.bucket}", "write" if use.writes else "read"
    if policy.missing:
        return Finding(
            "bucket", "warning", f"there is no bucket {url}", f"correct its name, or create it as in {ADMIN_PAGE}"
        )
    role = "roles/storage.objectUser" if use.writes else "roles/storage.objectViewer"
    grant = f"gcloud storage buckets add-iam-policy-binding {shlex.quote(url)} --role {role} --member"
    if use.as_node:
        message = (
            f"on the host network the pods {verb} {url} as their nodes' account, which Cluster Toolkit lets only read"
        )
        fix = (
            f"{grant} serviceAccount:NODE_SERVICE_ACCOUNT; or mount it with hostNetworkPodKSA, as artifacts.bucket does"
        )
        return Finding("bucket", "warning" if use.writes else "unknown", message, fix)
    enough = _WRITERS if use.writes else _READERS
    members = {member for name, given in (policy.grants or {}).items() if name in enough for member in given}
    who, as_linked = f"service account {account.name}", account.linked and not use.host_network
    if as_linked:
        who, fix = f"{who}, as {account.linked},", f"{grant} {shlex.quote(f'serviceAccount:{account.linked}')}"
        granted = f"serviceAccount:{account.linked}" in members
    else:
        fix, granted = f"{grant} {account.principal}", any(map(account.is_among, members))
    if granted or members & {"allUsers", "allAuthenticatedUsers"}:
        return Finding("bucket", "ok", f"{who} may {verb} {url}")
    if policy.grants is None:
        message = f"the grants on {url} cannot be read ({policy.why_unread}), and {who} must {verb} it"
    else:
        message = f"{url} does not let {who} {verb} it, unless the project does"
    if account.linked and not as_linked:
        message += f"; its link to {account.linked} does not count on the host network"
    doubtful = as_linked or (policy.grants is None and not account.linked)
    return Finding("bucket", "unknown" if doubtful else "warning", message, fix)


def check_deleted(run: Run, bucket: str, policy: BucketPolicy) -> list[Finding]:
    """Pruning keeps a listing short while the bill grows."""
    wanted, url = run.checkpoint, f"gs://{bucket}"
    update = f"gcloud storage buckets update {shlex.quote(url)}"
    if wanted.keep < 0 or policy.soft_delete_s is None:
        return []
    if policy.versioned:
        message = f"{url} keeps old versions, so every pruned checkpoint stays billed until a lifecycle rule deletes it"
        return [Finding("soft-delete", "warning", message, f"{update} --no-versioning --clear-soft-delete")]
    if not policy.soft_delete_s:
        return [Finding("soft-delete", "ok", f"{url} keeps nothing that is deleted")]
    message = (
        f"soft delete keeps every checkpoint that is pruned from {url} billed for {policy.soft_delete_s / 86400:g} days"
    )
    if wanted.cost.step_s:
        saves = min(run.steps, policy.soft_delete_s / wanted.cost.step_s) / wanted.interval
        held_gb = saves * wanted.cost.bytes / 1e9
        message += f": an estimated {held_gb / 1000:,.0f} TB, or ${held_gb * DOLLARS_PER_GB_MONTH:,.0f} a month" * (
            held_gb > 1000
        )
    return [Finding("soft-delete", "warning", message, f"{update} --clear-soft-delete")]
