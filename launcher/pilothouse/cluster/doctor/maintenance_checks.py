"""Whether GKE may stop a long run's nodes with no warning: for a host's maintenance, or to upgrade them."""

import json
import re
import subprocess
from dataclasses import dataclass

from pilothouse.clients.kube_kinds import Object, dig, label
from pilothouse.cluster.doctor.version_checks import gke_versions, numbers
from pilothouse.errors import InputError
from pilothouse.status.findings import ADMIN_PAGE, Finding
from pilothouse.yaml_files import parse_yaml
from pilothouse_keeper.objects import stamp, unix

DISRUPTION_CONFIG = "gke-disruption-handling"  # in kube-system
_KEY = "maintenance-experience.yaml"
# From Google's "Manage disruption to GKE nodes that don't live migrate": by minor version, where it is off by default.
_OFF_FROM: dict[tuple[int, ...], tuple[int, ...]] = {(1, 33): (1, 33, 5, 2469000), (1, 34): (1, 34, 1, 2037001)}
_NO_NODE_UPGRADES = ("NO_UPGRADES", "NO_MINOR_OR_NODE_UPGRADES")
_ENOUGH_S = 30 * 86400
_GCLOUD_S = 15  # `deploy` waits for it
_TURN_ON = (
    f"kubectl create configmap {DISRUPTION_CONFIG} -n kube-system --from-literal='{_KEY}=gracefulTermination: true'"
)


def check_graceful_termination(config: Object | None, nodes: list[Object], *, forbidden: bool = False) -> Finding:
    """`config` is the ConfigMap."""
    check, loss = (
        "graceful-termination",
        "maintenance that the keeper does not foresee loses the steps since the last save",
    )
    versions = [numbers(version) for version in gke_versions(nodes)]
    if forbidden:
        message = f"you may not read the ConfigMap kube-system/{DISRUPTION_CONFIG}; without it, {loss}"
        return Finding(check, "warning", message, f"ask an administrator, or get the reader role in {ADMIN_PAGE}")
    if not config:
        if versions and all(version < _OFF_FROM.get(version[:2], (1, 33)) for version in versions):
            return Finding(check, "ok", "on this version of GKE, pods get time to save before maintenance by default")
        return Finding(check, "warning", f"GKE's graceful termination is off, so {loss}", _TURN_ON)
    try:
        turned_on = dig(parse_yaml(dig(config, "data", _KEY, default=""), _KEY), "gracefulTermination") is True
    except InputError:
        turned_on = False
    if turned_on:
        return Finding(check, "ok", "GKE gives pods time to save before maintenance")
    fix = f"kubectl edit configmap {DISRUPTION_CONFIG} -n kube-system, and put `gracefulTermination: true` in {_KEY}"
    return Finding(check, "warning", f"{DISRUPTION_CONFIG} does not turn graceful termination on, so {loss}", fix)


@dataclass(frozen=True, kw_only=True)
class GkeCluster:
    """Its settings at Google, which Kubernetes does not show."""

    flags: str = "CLUSTER --location LOCATION"  # that name it to gcloud
    settings: Object | None = None
    why_unread: str = ""


def read_gke_cluster(context: str) -> GkeCluster:
    """Asks gcloud, if the context has the name that gcloud gave it."""
    named = re.fullmatch(r"gke_([a-z][-a-z0-9.:]*)_([a-z][-a-z0-9]*)_([a-z][-a-z0-9]*)", context)
    if not named:
        return GkeCluster(why_unread="the context's name does not say which GKE cluster this is")
    project, location, name = named.groups()
    flags = f"{name} --location {location} --project {project}"
    command = ["gcloud", "container", "clusters", "describe", *flags.split(), "--quiet"]
    command.append("--format=json(name,maintenancePolicy,nodePools[].name,nodePools[].management)")
    try:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GCLOUD_S, check=True)
        return GkeCluster(flags=flags, settings=dict(json.loads(answer.stdout)))
    except FileNotFoundError:
        return GkeCluster(flags=flags, why_unread="gcloud is not installed")
    except (OSError, subprocess.SubprocessError, ValueError, TypeError):
        return GkeCluster(flags=flags, why_unread="`gcloud container clusters describe` failed")


def check_upgrades(cluster: GkeCluster, nodes: list[Object], now: float) -> Finding:
    check, risk = "node-upgrades", "GKE may upgrade the nodes during the run, which restarts it for each one"
    fix = (
        f"gcloud container clusters update {cluster.flags} --add-maintenance-exclusion-name training "
        "--add-maintenance-exclusion-scope no_minor_or_node_upgrades --add-maintenance-exclusion-until-end-of-support"
    )
    if cluster.settings is None:
        message = f"the maintenance exclusions cannot be read, as {cluster.why_unread}; without one, {risk}"
        return Finding(check, "warning", message, f"nothing, if the cluster has one; else {fix}")
    pools = {pool.get("name"): pool for pool in cluster.settings.get("nodePools") or []}
    used = {label(node, "cloud.google.com/gke-nodepool") for node in nodes}
    if used and used <= pools.keys() and not any(dig(pools[name], "management", "autoUpgrade") for name in used):
        return Finding(check, "ok", "the run's node pools are not upgraded automatically")
    until = _excluded_until(cluster.settings, now)
    if until - now >= _ENOUGH_S:
        return Finding(check, "ok", "a maintenance exclusion holds node upgrades back for at least 30 days")
    if until > now:
        return Finding(check, "warning", f"the maintenance exclusion ends at {stamp(until)}, and then {risk}", fix)
    return Finding(check, "warning", f"no maintenance exclusion covers node upgrades, so {risk}", fix)


def _excluded_until(settings: Object, now: float) -> float:
    """Exclusions that follow each other with no gap add up."""
    spans = []
    for exclusion in dig(settings, "maintenancePolicy", "window", "maintenanceExclusions", default={}).values():
        options = exclusion.get("maintenanceExclusionOptions") or {}
        if options.get("scope", "NO_UPGRADES") in _NO_NODE_UPGRADES:
            endless = options.get("endTimeBehavior") == "UNTIL_END_OF_SUPPORT" and not exclusion.get("endTime")
            end = now + _ENOUGH_S if endless else unix(exclusion.get("endTime"))
            spans.append((unix(exclusion.get("startTime")), end))
    until = now
    for start, end in sorted(spans):
        if start <= until:
            until = max(until, end)
    return until
