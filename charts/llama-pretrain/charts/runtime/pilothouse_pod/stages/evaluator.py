"""The controller's other work: it makes a Job that scores a run's checkpoints whenever some are due.

A plain Job, so that its end means nothing to the training or to the keeper. All that is remembered is on the objects.
"""

import hashlib
import json
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime

from pilothouse_pod.records import backlog, chain
from pilothouse_pod.records.backlog import Backlog
from pilothouse_pod.records.redaction import WEBHOOK
from pilothouse_pod.stages.controller_api import CONFIG_MAPS, JOBS, PODS, Api, Object
from pilothouse_pod.telemetry.webhook import Alert, Webhook

RETRY_AFTER_S = (30, 600, 3600)  # a Job that has scored nothing; it holds no GPU meanwhile
ANSWER_S = 300
ALERT_AFTER_S = 3600  # enough for a pool to make a node, and for that to pull the image
_OF, _ASKED, _TRIES = "pilothouse/objects", "pilothouse/due", "pilothouse/tries"  # annotations


class Evaluator:
    """Of one run, as the cluster was when this was made."""

    def __init__(self, api: Api, training: Object, settings: Object) -> None:
        self.api, self.training, self.settings = api, training, settings
        self.name, text = training["metadata"]["name"], settings["data"][backlog.OBJECTS_FILE]
        self.objects = json.loads(text)
        self.version = hashlib.sha256((training["metadata"]["uid"] + text).encode()).hexdigest()[:12]
        self.noted = _parse(_notes(settings).get(backlog.NOTE, "{}"))
        self.job = self._current(JOBS, backlog.JOB)

    @property
    def is_scoring(self) -> bool:
        return bool(self.job and not _ended_at(self.job))

    def advance(self, *, all_ended: bool, has_turn: bool) -> Backlog:
        """`all_ended`: no JobSet of the release holds nodes, or ever will. `has_turn`: no phase is being scored."""
        has_begun = not chain.is_gated(self.training)
        has_ended = bool(self.training.get("status", {}).get("terminalState")) or all_ended
        if self.noted.final_for == self.version:
            found = self.noted
        elif not has_begun or (self.objects["waits"] and not all_ended):
            found = Backlog(state=backlog.DONE if all_ended else backlog.DEFERRED)
            if self.is_scoring:  # a phase was added, and needs the node
                self.api.delete(JOBS, backlog.JOB.format(self.name))
        else:
            found = self._look_and_score(has_turn)
            if has_ended and found.state in (backlog.IDLE, backlog.FAILED):
                state = backlog.FAILED if found.due or found.problem else backlog.DONE
                found = replace(found, state=state, final_for=self.version)
            found = self._alert_if_held(found)
        if found != self.noted:
            if found.final_for or found.state == backlog.DEFERRED:
                self.api.delete(PODS, backlog.POD.format(self.name))
            patch = {"metadata": {"annotations": {backlog.NOTE: json.dumps(asdict(found))}}}
            self.api.call(CONFIG_MAPS, backlog.CONFIG_MAP.format(self.name), patch)
        return found

    def _look_and_score(self, has_turn: bool) -> Backlog:
        unknown = replace(self.noted, state=backlog.LOOKING, problem="", final_for="")
        try:
            found = self._ask() or unknown
            return found if found.state == backlog.LOOKING else replace(found, state=self._score(found, has_turn))
        except OSError as error:  # such as a quota or a policy that refuses the pod
            return replace(unknown, problem=str(error))

    def _alert_if_held(self, found: Backlog) -> Backlog:
        """A pod that never starts, or that dies before it records a try, cannot say so itself."""
        job_status = (self.job or {}).get("status", {})
        if found.state == backlog.LOOKING:
            why = found.problem or f"the pod {backlog.POD.format(self.name)} does not start"
        elif self.is_scoring and not job_status.get("ready"):
            why = f"the pod of the Job {backlog.JOB.format(self.name)} does not start"
        else:
            why = "each of its Jobs has failed" if found.state == backlog.FAILED and found.due else ""
        since = (self.noted.held_since or time.time()) if why else 0.0
        has_alerted = self.noted.has_alerted and found.step in (None, self.noted.step) and not found.final_for
        if why and not has_alerted and (found.state == backlog.FAILED or time.time() >= since + ALERT_AFTER_S):
            url, then = os.environ.get(WEBHOOK), f"status {self.name} -n {self.training['metadata']['namespace']}"
            alert = Alert(run=self.name, kind="not_scored", what="is not being scored:", detail=why, next_command=then)
            error = Webhook(url).post(alert) if url else None
            has_alerted = not (error and error.temporary)
            print(f"warning: {self.name} {alert.what} {why}")
        return replace(found, held_since=since, has_alerted=has_alerted)

    def _ask(self) -> Backlog | None:
        pod = self._current(PODS, backlog.POD)
        status = (pod or {}).get("status", {})
        if not pod:
            self._make(PODS, self.objects["pod"], {})
        elif status.get("phase") in ("Failed", "Succeeded") or "deletionTimestamp" in pod["metadata"]:
            self.api.delete(PODS, backlog.POD.format(self.name))
        elif status.get("phase") == "Running":
            try:
                with socket.create_connection((status["podIP"], backlog.PORT), timeout=5) as connection:
                    connection.settimeout(ANSWER_S)
                    return _parse(connection.makefile().read())
            except (OSError, ValueError) as error:
                name = pod["metadata"]["name"]
                raise OSError(f"the pod {name} does not answer on port {backlog.PORT}: {error}") from error
        return None

    def _score(self, found: Backlog, has_turn: bool) -> str:
        if self.is_scoring:
            return backlog.SCORING
        if not found.due:
            return backlog.IDLE
        asked, tries = f"{found.revision} {list(found.due)}", 0
        if self.job and _notes(self.job)[_ASKED] == asked:
            tries = int(_notes(self.job)[_TRIES])
            if tries > len(RETRY_AFTER_S):
                return backlog.FAILED
            if time.time() < _ended_at(self.job) + RETRY_AFTER_S[tries - 1]:
                return backlog.RETRYING
        if has_turn:
            self.api.delete(JOBS, backlog.JOB.format(self.name))
            self.job = self._make(JOBS, self.objects["job"], {_ASKED: asked, _TRIES: str(tries + 1)})
            print(f"scoring steps {list(found.due)} of {self.name}")
        return backlog.SCORING

    def _current(self, kind: str, name: str) -> Object | None:
        """One that was made from other values is deleted. One that is not this release's is left alone."""
        found = self.api.call(kind, name.format(self.name))
        if found and _OF not in _notes(found):
            raise OSError(f"{found['kind']} {found['metadata']['name']} is not of this release")
        if found and _notes(found)[_OF] != self.version:
            self.api.delete(kind, name.format(self.name))
            return None
        return found

    def _make(self, kind: str, document: Object, notes: dict[str, str]) -> Object | None:
        """The ConfigMap owns it, so that it goes when the release does."""
        owner = {key: self.settings["metadata"][key] for key in ("name", "uid")}
        document["metadata"]["ownerReferences"] = [
            owner | {"apiVersion": "v1", "kind": "ConfigMap", "controller": True}
        ]
        _notes(document).update(notes | {_OF: self.version})
        _notes(document["spec"].get("template", document))["pilothouse/training-uid"] = self.training["metadata"]["uid"]
        return self.api.create(kind, document)


def advance(api: Api, trainings: Sequence[Object], all_ended: bool) -> bool:
    """Returns whether anything is being scored, or is about to be. The phases take turns."""
    evaluators = []
    for training in trainings:
        if settings := api.call(CONFIG_MAPS, backlog.CONFIG_MAP.format(training["metadata"]["name"])):
            evaluators.append(Evaluator(api, training, settings))
    states = set()
    for each in evaluators:
        has_turn = not any(other.is_scoring for other in evaluators)
        states.add(each.advance(all_ended=all_ended, has_turn=has_turn).state)
    return bool(states & {backlog.LOOKING, backlog.SCORING, backlog.RETRYING})


def _parse(text: str) -> Backlog:
    found = Backlog(**json.loads(text))
    return replace(found, due=tuple(found.due))


def _notes(document: Object) -> dict[str, str]:
    notes: dict[str, str] = document["metadata"].setdefault("annotations", {})
    return notes


def _ended_at(job: Object) -> float:
    """0 if it has not. A Job whose pod is on a dead node gets no further than FailureTarget."""
    for each in job.get("status", {}).get("conditions", []):
        if each["type"] in ("Complete", "Failed", "FailureTarget") and each["status"] == "True":
            return datetime.fromisoformat(each["lastTransitionTime"].replace("Z", "+00:00")).timestamp()
    return 0.0
