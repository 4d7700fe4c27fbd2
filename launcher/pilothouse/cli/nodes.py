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
from pilothouse.cluster import nodes as work
from pilothouse.errors import InputError
from pilothouse.text import printable
from pilothouse_keeper import evidence, records
from pilothouse_keeper.objects import GPU, not_ready_since, stamp, whole

_USAGE = "write `pilothouse nodes`, `pilothouse nodes quarantine NODE` or `pilothouse nodes release NODE`"
_XID_CAUSES = ("gpu_fault", "gpu_contained_error", "nvlink_fault", evidence.CRITICAL_XID)


def nodes(
    action: Annotated[str, typer.Argument(metavar="[quarantine|release]", show_default=False)] = "",
    node: Annotated[str, typer.Argument(metavar="[NODE]", show_default=False)] = "",
    reason: Annotated[str, typer.Option(help="Why, for the record on a quarantined node.", show_default=False)] = "",
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """List the nodes, those with trouble first. Or quarantine one, so that no run is placed on it, or release it."""
    if action not in ("", "quarantine", "release"):
        raise InputError(f"nodes has no action {action!r}; {_USAGE}")
    if action and not node:
        raise InputError(f"{action} needs a node's name; {_USAGE}")
    if reason and action != "quarantine":
        raise InputError("--reason goes with `pilothouse nodes quarantine NODE` alone; leave it out")
    cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    if not action:
        rows = sorted(
            map(_row, work.read_nodes(cluster).values()), key=lambda row: (row["state"] == "ready", row["name"])
        )
    else:
        found, changed = (
            work.quarantine(cluster, node, reason) if action == "quarantine" else work.release(cluster, node)
        )
        rows = [_row(found)]
        print_notices(work.effects_on_runs(cluster, node) if action == "quarantine" else [])
    if as_json:
        print_json(rows)
        return
    if not action:
        columns = ("name", "gpus", "rack", "state", "since", "reason")
        print_table([*map(str.upper, columns)], [[printable(str(row[key] or "")) for key in columns] for row in rows])
    elif action == "quarantine":
        print(f"Quarantined {node}." if changed else f"{node} is quarantined already.")
    else:
        print(f"Released {node}." if changed else f"{node} is not quarantined.")
    _print_how_to_report(rows)


def heal(
    name: RunName,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Do once what the keeper does: free a run's pod from a dead node, or quarantine a bad node and move the run."""
    cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    told: dict[str, list[dict[str, str]]] = {}
    for repair in work.heal(cluster, name, dry_run, say):
        told.setdefault(name_of(repair.node), []).append({"action": repair.reason, "message": repair.message})
        if not as_json:
            print(printable(repair.message), flush=True)
    after = work.read_nodes(cluster) if told else {}
    rows = [_row(after[node]) | {"repairs": repairs} for node, repairs in told.items() if node in after]
    if as_json:
        print_json(rows)
    elif not told:
        print(f"{name} has no pod on a dead or quarantined node, and no failure that points to one node.")
    else:
        _print_how_to_report(rows)


def _row(node: Object) -> dict[str, Any]:
    quarantined, down_at, mark = (
        records.is_quarantined(node),
        not_ready_since(node),
        evidence.gke_mark(node, time.time()),
    )
    record = records.quarantine_of(node) if quarantined else None
    states = {
        "quarantined": quarantined,
        "not ready": down_at,
        "cordoned": dig(node, "spec", "unschedulable"),
        "marked": mark,
    }
    since = record.at if record else down_at
    unexplained = "Tainted without a record." if quarantined else f"GKE has marked it: {mark[1]}." if mark else ""
    return {
        "name": name_of(node),
        "quarantined": quarantined,
        "reason": record.reason if record else unexplained,
        "cause": record.cause if record else mark[0] if mark else "",
        "by": record.by if record else "",
        "since": stamp(since) if since else None,
        "state": ", ".join(state for state, holds in states.items() if holds) or "ready",
        "gpus": whole(dig(node, "status", "allocatable", GPU)),
        "rack": label(node, work.RACK),
    }


def _print_how_to_report(rows: list[dict[str, Any]]) -> None:
    """From Google's "Manage AI-optimized GKE clusters"."""
    faulty = [row for row in rows if row["quarantined"] and row["cause"] != evidence.MAINTENANCE]
    if not faulty:
        return
    print("\nTo report a host to Google, once you are sure of the fault (XID, SDC, PERFORMANCE or unspecified):")
    for row in faulty:
        fault = "XID" if row["cause"] in _XID_CAUSES else "unspecified"
        print(f"  kubectl label node {row['name']} cloud.google.com/fault-behavior={fault}")
    print("That stops the machine and wipes its local SSD. On A4X the repair takes 3 to 14 days, with no substitute.")
    print("When a node is sound again: pilothouse nodes release NODE")
