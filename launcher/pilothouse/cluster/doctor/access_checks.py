"""Whether the API server would take the release from this user: permissions, names, and a dry run."""

from collections.abc import Callable

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ApiError, Cluster, Forbidden, NotServed
from pilothouse.clients.kube_kinds import Kind, Object, kind_of, label, name_of
from pilothouse.status.findings import ADMIN_PAGE, Finding, unknown
from pilothouse.values.rendering import Rendered
from pilothouse_keeper.objects import RELEASE
from pilothouse_pod.records.chain import PROGRAMME
from pilothouse_pod.records.formatting import counted

_FIX = f"have an administrator bind the pilothouse-user role of {ADMIN_PAGE} to you"
# Verb, kind, subresource, and the command that needs it.
_TO_OPERATE = (
    ("list", kinds.JOBSET, "", "list"),
    ("list", kinds.WORKLOAD, "", "status"),
    ("list", kinds.JOB, "", "status"),
    ("list", kinds.POD, "", "status"),
    ("list", kinds.EVENT, "", "status"),
    ("get", kinds.POD, "log", "logs"),
    ("create", kinds.POD, "exec", "stacks"),
    ("patch", kinds.WORKLOAD, "", "pause"),
    ("delete", kinds.JOBSET, "", "delete"),
)


def guarded(check: str, what: str, run_check: Callable[[], list[Finding]]) -> list[Finding]:
    """The check's findings, or an "unknown" one if the user may not read `what`."""
    try:
        return run_check()
    except Forbidden:
        return [unknown(check, what)]


def check_permissions(cluster: Cluster, rendered: Rendered) -> list[Finding]:
    def denied(verb: str, kind: Kind, subresource: str = "") -> bool:
        return bool(cluster.version_of(kind)) and not cluster.allows(verb, kind, subresource)

    created = dict.fromkeys([*map(kind_of, rendered.objects), kinds.SECRET])  # Helm records a release in a Secret
    to_install = [*(("create", kind) for kind in created), ("list", kinds.SECRET), ("update", kinds.SECRET)]
    if rendered.evaluator:  # nobody can put a right in a Role that they do not have
        to_install += [(verb, kind) for kind in (kinds.JOB, kinds.POD) for verb in ("create", "patch", "delete")]
    try:
        blocking = [f"{verb} {kind.plural}" for verb, kind in to_install if denied(verb, kind)]
        limiting = []
        for verb, kind, subresource, command in _TO_OPERATE:
            if denied(verb, kind, subresource):
                resource = f"{kind.plural}/{subresource}" if subresource else kind.plural
                limiting.append(f"{verb} {resource} (for `{command}`)")
    except ApiError as error:
        return [Finding("permissions", "unknown", f"the cluster does not say what you may do: {error}", _FIX)]
    where = f"in namespace {cluster.namespace} you may"
    findings = []
    if blocking:
        findings.append(Finding("permissions", "error", f"{where} not {', '.join(blocking)}", _FIX))
    if limiting:
        findings.append(Finding("permissions", "warning", f"{where} not {', '.join(limiting)}", _FIX))
    return findings or [Finding("permissions", "ok", f"{where} install and operate a run")]


def check_names(cluster: Cluster, rendered: Rendered) -> list[Finding]:
    """A stage or a phase is named NAME-SOMETHING, and so may another release be."""
    release, findings = rendered.run.phase.programme or rendered.run.name, []
    for name in map(name_of, rendered.jobsets):
        found = cluster.get(kinds.JOBSET, name)
        owner = label(found, PROGRAMME) or label(found, RELEASE) or name
        if found and owner != release:
            fix = f"choose another name, or when that run has ended, `pilothouse delete {owner}`"
            findings.append(Finding("names", "error", f"the run {owner} has a JobSet named {name} already", fix))
    return findings


def jobs_of(jobset: Object) -> list[Object]:
    """The Jobs that JobSet will make. Nothing checks a pod template while it is inside a JobSet."""
    return [
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": f"{name_of(jobset)}-{job['name']}-0"},
            "spec": job["template"]["spec"],
        }
        for job in jobset["spec"]["replicatedJobs"]
    ]


def dry_run(cluster: Cluster, rendered: Rendered) -> list[Finding]:
    findings, untried = [], set()
    documents = [*rendered.objects, *(job for jobset in rendered.jobsets for job in jobs_of(jobset))]
    documents += [rendered.evaluator["job"]] if rendered.evaluator else []
    for document in documents:
        try:
            cluster.dry_run(kind_of(document), document)
        except (Forbidden, NotServed):
            untried.add(document["kind"])
        except ApiError as error:
            # 409: the name is in use, which the server checks last. 404: a dry run has not made the binding's Role.
            if error.status != 409 and (error.status, document["kind"]) != (404, "RoleBinding"):
                message = f"the cluster rejects {document['kind']} {name_of(document)}: {error}"
                fix = "correct the value behind that field; `pilothouse render` prints the manifests"
                findings.append(Finding("dry-run", "error", message, fix))
    if untried:
        message = f"not tried, because a permission or an API is missing: {', '.join(sorted(untried))}"
        findings.append(
            Finding("dry-run", "unknown", message, f"see the other findings, and the roles in {ADMIN_PAGE}")
        )
    return findings or [Finding("dry-run", "ok", f"the cluster accepts all {counted(len(documents), 'object')}")]
