"""`pilothouse nodes` and `pilothouse heal`."""

import time
from typing import Annotated, Any

import typer

from pilothouse.cli.options import AsJson, Context, Kubeconfig, Namespace
from pilothouse.cli.output import print_json, print_notices, print_table, say
from pilothouse.cli.status import RunName
from pilothouse.clients.kube import connect
from pilothouse.clients.kube_kinds import Object, dig, label, name_of
from pilothouse.clients.request import Target
from pilothouse.cluster import nodes as cluster_nodes
from pilothouse.errors import InputError
from pilothouse.text import printable
from pilothouse_keeper import evidence, records
from pilothouse_keeper.objects import not_ready_since, offered_gpus, stamp

_USAGE = "write `pilothouse nodes`, `pilothouse nodes quarantine NODE` or `pilothouse nodes release NODE`"
_XID_CAUSES = ("gpu_fault", "gpu_contained_error", "nvlink_fault", evidence.CRITICAL_XID)


def nodes(
    action: Annotated[str, typer.Argument(metavar="[quarantine|release]", show_default=False)] = "",
    node: Annotated[str, typer.Argument(metavar="[NODE]", show_default=False)] = "",
    reason: Annotated[
        str, typer.Option(help="Why you quarantine the node. It is stored on the node.", show_default=False)
    ] = "",
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """List the cluster's nodes, with the unhealthy ones first.

    `nodes quarantine NODE` keeps runs off a node, and `nodes release NODE` lets them use it again.
    """
    if action not in ("", "quarantine", "release"):
        raise InputError(f"nodes has no action {action!r}; {_USAGE}")
    if action and not node:
        raise InputError(f"{action} needs a node's name; {_USAGE}")
    if reason and action != "quarantine":
        raise InputError("--reason is only for `pilothouse nodes quarantine NODE`; leave it out")
    cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    if action == "quarantine":
        found, changed = cluster_nodes.quarantine(cluster, node, reason)
        rows = [_row(found)]
        message = f"Quarantined {node}." if changed else f"{node} is quarantined already."
        print_notices(cluster_nodes.effects_on_runs(cluster, node))
    elif action == "release":
        found, changed = cluster_nodes.release(cluster, node)
        rows = [_row(found)]
        message = f"Released {node}." if changed else f"{node} is not quarantined."
    else:
        rows = [_row(each) for each in cluster_nodes.read_nodes(cluster).values()]
        rows.sort(key=lambda row: (row["state"] == "ready", row["name"]))
        message = ""
    if as_json:
        print_json(rows)
        return
    if message:
        print(message)
    else:
        columns = ("name", "gpus", "rack", "state", "since", "reason")
        print_table([*map(str.upper, columns)], [[printable(str(row[key] or "")) for key in columns] for row in rows])
    _print_how_to_report(rows)


def heal(
    name: RunName,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Move a run off a dead or faulty node.

    It deletes a pod that is stuck on a dead node, or quarantines a faulty node so that the run restarts elsewhere.
    The keeper does the same by itself, if the cluster has one.
    """
    cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    repairs_by_node: dict[str, list[dict[str, str]]] = {}
    for repair in cluster_nodes.heal(cluster, name, dry_run, say):
        repairs_by_node.setdefault(name_of(repair.node), []).append(
            {"action": repair.reason, "message": repair.message}
        )
        if not as_json:
            print(printable(repair.message), flush=True)
    after = cluster_nodes.read_nodes(cluster) if repairs_by_node else {}
    rows = [
        _row(after.get(node, {"metadata": {"name": node}})) | {"repairs": repairs}
        for node, repairs in repairs_by_node.items()
    ]
    if as_json:
        print_json(rows)
    elif not repairs_by_node:
        print(f"{name} has no pod on a dead or quarantined node, and no failure that points to one node.")
    else:
        _print_how_to_report(rows)


def _row(node: Object) -> dict[str, Any]:
    quarantined = records.is_quarantined(node)
    down_at = not_ready_since(node)
    mark = evidence.gke_mark(node, time.time())
    record = records.quarantine_of(node) if quarantined else None
    states = {
        "quarantined": quarantined,
        "probing": record and record.probing_since,
        "not ready": down_at,
        "cordoned": dig(node, "spec", "unschedulable"),
        "marked": mark,
    }
    cause, reason = "", ""
    if mark:
        cause, reason = mark[0], f"GKE has marked it: {mark[1]}."
    if record:
        cause, reason = record.cause, f"{record.reason} {_way_back(record)}".strip()
    elif quarantined:
        reason = "Tainted without a record."
    since = record.at if record else down_at
    return {
        "name": name_of(node),
        "quarantined": quarantined,
        "reason": reason,
        "cause": cause,
        "by": record.by if record else "",
        "since": stamp(since) if since else None,
        "state": ", ".join(state for state, applies in states.items() if applies) or "ready",
        "gpus": offered_gpus(node),
        "rack": label(node, cluster_nodes.RACK),
    }


def _way_back(record: records.Quarantine) -> str:
    """Why the keeper has not released the node, although it may have been rebooted."""
    if record.probe_result:
        return f"Its last probe: {record.probe_result}"
    if record.relapsed and not record.lapses and record.cause != records.BY_HAND:
        return "It had passed a probe shortly before, so a reboot will not release it."
    return ""


def _print_how_to_report(rows: list[dict[str, Any]]) -> None:
    """The procedure is from Google's "Manage AI-optimized GKE clusters"."""
    faulty = [row for row in rows if row["quarantined"] and row["cause"] != evidence.MAINTENANCE]
    if not faulty:
        return
    print("\nTo report a host to Google, once you are sure of the fault (XID, SDC, PERFORMANCE or unspecified):")
    for row in faulty:
        fault = "XID" if row["cause"] in _XID_CAUSES else "unspecified"
        print(f"  kubectl label node {row['name']} cloud.google.com/fault-behavior={fault}")
    print("That stops the machine and wipes its local SSD. On A4X the repair takes 3 to 14 days, with no substitute.")
    print("The keeper probes and releases a repaired node, unless a person quarantined it.")
    print("To release one yourself: pilothouse nodes release NODE")
