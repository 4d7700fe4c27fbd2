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
LINKED_ACCOUNT = "iam.gke.io/gcp-service-account"
DOLLARS_PER_GB_MONTH = 0.02  # the list price of regional standard storage
_WRITERS = {
    f"roles/storage.{role}"
    for role in ("objectUser", "objectAdmin", "admin", "legacyBucketWriter", "legacyBucketOwner")
}
_READERS = {*_WRITERS, "roles/storage.objectViewer"}


@dataclass(frozen=True, kw_only=True)
class BucketUse:
    """A bucket as one stage mounts it."""

    bucket: str
    writes: bool
    checkpoints: bool
    host_network: bool
    as_node: bool  # the pods reach it with their node's account, not their own


@dataclass(frozen=True, kw_only=True)
class ServiceAccount:
    """The pods' Kubernetes service account."""

    namespace: str
    name: str
    project: str = ""  # the cluster's, if it is known
    linked: str = ""  # the Google service account that it acts as, off the host network

    @property
    def principal(self) -> str:
        """Its IAM name, as a word for a shell, which looks up the project's number."""
        project = self.project or "PROJECT"
        number = f"$(gcloud projects describe {project} --format='value(projectNumber)')"
        pool = f"iam.googleapis.com/projects/{number}/locations/global/workloadIdentityPools/{project}.svc.id.goog"
        return f"principal://{pool}/subject/ns/{self.namespace}/sa/{self.name}"

    def is_covered_by(self, member: str) -> bool:
        """Whether an IAM member is this account, or a set that includes it."""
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


def uses(run: Run, pods: PodSet, claimed: Mapping[str, Object]) -> Iterator[BucketUse]:
    """The buckets that a stage mounts. `claimed` has the `csi` settings of the volume behind each PVC."""
    mounts = {mount["name"]: mount for mount in pods.spec["containers"][0]["volumeMounts"]}
    folders = (
        run.artifacts.folder,
        run.checkpoint.folder,
        run.finetune.folder,
        run.export.folder,
        run.data.index_folder,
    )

    def mount_of(folder: str) -> str:
        containing = [
            name for name, mount in mounts.items() if PurePosixPath(folder).is_relative_to(mount["mountPath"])
        ]
        return max(containing, key=lambda name: len(mounts[name]["mountPath"]), default="")

    for volume in pods.spec["volumes"]:
        csi = volume.get("csi") or claimed.get(dig(volume, "persistentVolumeClaim", "claimName", default=""), {})
        if csi.get("driver") == GCS_DRIVER:
            attributes = csi.get("volumeAttributes") or {}
            host = bool(pods.spec.get("hostNetwork"))
            yield BucketUse(
                bucket=(csi.get("volumeHandle") or attributes["bucketName"]).partition(":")[0],
                writes=volume["name"] in map(mount_of, folders),
                checkpoints=volume["name"] == mount_of(run.checkpoint.folder),
                host_network=host,
                as_node=host and attributes.get("hostNetworkPodKSA") != "true",
            )


def check_grant(use: BucketUse, account: ServiceAccount, policy: BucketPolicy) -> Finding:
    """A missing grant is never an error: one on the whole project would also work, and we do not read those."""
    url = f"gs://{use.bucket}"
    verb = "write" if use.writes else "read"
    if policy.missing:
        return Finding(
            "bucket", "warning", f"there is no bucket {url}", f"correct its name, or create it as in {ADMIN_PAGE}"
        )
    role = "roles/storage.objectUser" if use.writes else "roles/storage.objectViewer"
    grant = f"gcloud storage buckets add-iam-policy-binding {shlex.quote(url)} --role {role} --member"
    if use.as_node:
        message = (
            f"on the host network the pods {verb} {url} as their nodes' account, which Cluster Toolkit makes read-only"
        )
        fix = (
            f"{grant} serviceAccount:NODE_SERVICE_ACCOUNT; or mount it with hostNetworkPodKSA, as artifacts.bucket does"
        )
        return Finding("bucket", "warning" if use.writes else "unknown", message, fix)
    members: set[str] = set()
    for sufficient_role in _WRITERS if use.writes else _READERS:
        members |= (policy.grants or {}).get(sufficient_role, set())
    who = f"service account {account.name}"
    as_linked = bool(account.linked) and not use.host_network
    if as_linked:
        who += f", as {account.linked},"
        member = f"serviceAccount:{account.linked}"
        fix, granted = f"{grant} {shlex.quote(member)}", member in members
    else:
        fix, granted = f"{grant} {account.principal}", any(map(account.is_covered_by, members))
    if granted or members & {"allUsers", "allAuthenticatedUsers"}:
        return Finding("bucket", "ok", f"{who} may {verb} {url}")
    if policy.grants is None:
        message = f"the grants on {url} cannot be read ({policy.why_unread}), and {who} must {verb} it"
    else:
        message = f"{url} does not let {who} {verb} it, unless a grant on the whole project does"
    if account.linked and not as_linked:
        message += f"; its link to {account.linked} does not count on the host network"
    doubtful = as_linked or (policy.grants is None and not account.linked)
    return Finding("bucket", "unknown" if doubtful else "warning", message, fix)


def check_deleted(run: Run, bucket: str, policy: BucketPolicy) -> list[Finding]:
    """Warns if pruned checkpoints are still billed, which no listing of the bucket shows."""
    checkpoint, url = run.checkpoint, f"gs://{bucket}"
    update = f"gcloud storage buckets update {shlex.quote(url)}"
    if checkpoint.keep < 0 or policy.soft_delete_s is None:
        return []
    if policy.versioned:
        message = f"{url} keeps old versions, so every pruned checkpoint stays billed until a lifecycle rule deletes it"
        return [Finding("soft-delete", "warning", message, f"{update} --no-versioning --clear-soft-delete")]
    if not policy.soft_delete_s:
        return [Finding("soft-delete", "ok", f"{url} keeps nothing that is deleted")]
    message = (
        f"soft delete keeps every checkpoint that is pruned from {url} billed for {policy.soft_delete_s / 86400:g} days"
    )
    if checkpoint.cost.step_s:
        saves = min(run.steps, policy.soft_delete_s / checkpoint.cost.step_s) / checkpoint.interval
        held_gb = saves * checkpoint.cost.bytes / 1e9
        if held_gb > 1000:
            message += f": an estimated {held_gb / 1000:,.0f} TB, or ${held_gb * DOLLARS_PER_GB_MONTH:,.0f} a month"
    return [Finding("soft-delete", "warning", message, f"{update} --clear-soft-delete")]
