"""What a run's pods have made of a change in place. Pod 0 says so in its log, and in the checkpoint folder."""

import itertools
import json

from pilothouse.clients.kube import ApiError, Cluster, Unreachable
from pilothouse.clients.kube_kinds import JOBSET, dig, name_of
from pilothouse.errors import PilothouseError
from pilothouse.status.checkpoints import folder_of
from pilothouse.status.findings import Notice, clause
from pilothouse.status.pods import main_container
from pilothouse.status.snapshot import Snapshot
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.accepted import ACCEPTED_FILE, Accepted
from pilothouse_pod.records.log_lines import CHANGE, CHANGE_REFUSED, Incident, incidents_in
from pilothouse_pod.spec.run import BESIDE_TRAINING, Run

_LINES = 5000  # pod 0 answers within two minutes of the change, and again at the start of each later attempt


def read_accepted(cluster: Cluster, run: Run) -> Accepted | None:
    """None if this release's training has not begun, or this machine cannot read its checkpoint folder."""
    uid = dig(cluster.get(JOBSET, run.name), "metadata", "uid")
    try:
        found = jsonform.load(Accepted, json.loads(folder_of(run).read(ACCEPTED_FILE)))
    except (PilothouseError, ValueError):
        return None
    return found if found.release == uid else None


def read_answer(cluster: Cluster, snapshot: Snapshot) -> Incident | None:
    """Pod 0's answer to the newest change. One request, and none for a run whose values have never changed."""
    pod = snapshot.pod_at(0)
    if not (snapshot.changed_at and pod) or snapshot.stage.name in BESIDE_TRAINING:
        return None
    if dig(pod, "status", "phase") == "Pending":
        return None
    try:
        log = cluster.log(name_of(pod), main_container(pod), since=snapshot.changed_at)
        text = b"\n".join(itertools.islice(log, _LINES))
    except (ApiError, Unreachable):
        return None
    answers = [incident for incident in incidents_in(text) if incident.kind in (CHANGE, CHANGE_REFUSED)]
    return answers[-1] if answers else None


def refusal_in(answer: Incident | None, snapshot: Snapshot) -> tuple[Notice, ...]:
    if not answer or answer.kind != CHANGE_REFUSED:
        return ()
    run = f"{snapshot.name} -n {snapshot.namespace}"
    summary = f"Its pods have refused the values that Helm now has, and {clause(answer.text)}."
    advice = f"set those values back with `helm upgrade`, or with `pilothouse update {run} --set KEY=VALUE`"
    return (Notice(CHANGE_REFUSED, summary, advice),)
