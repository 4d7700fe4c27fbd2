"""The course of an acceptance: every node, then those left in doubt, and then the benchmark."""

import dataclasses
import time
from pathlib import Path

from pilothouse.clients import kube
from pilothouse.clients.request import Request, Target
from pilothouse.clients.run_folder import RunFolder, read_survey
from pilothouse.clients.storage import open_storage
from pilothouse.cluster.acceptance import probing, releases
from pilothouse.cluster.acceptance.candidates import Batch, batches, read_pool
from pilothouse.cluster.acceptance.outcome import Acceptance, Benchmark
from pilothouse.cluster.acceptance.releases import Say, installed
from pilothouse.cluster.doctor.examination import examine
from pilothouse.cluster.nodes import read_nodes
from pilothouse.errors import InputError, PilothouseError
from pilothouse.planning.cost.published import published_for
from pilothouse.releases.deploy import check_plan
from pilothouse.report.build import report_for
from pilothouse.report.min_ratio import accept
from pilothouse.text import at_home
from pilothouse.values.rendering import render
from pilothouse_keeper.objects import not_ready_since
from pilothouse_pod.probe.node_verdicts import PASS, UNTESTED
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.survey import Survey
from pilothouse_pod.spec.run import Run

PASSES = 3
_PROBE_S = 3600  # beyond its start and its burn-in. The limit frees the GPUs if this command is killed outright
_FOR_ALL = ("kueue.x-k8s.io/podset-required-topology", "kueue.x-k8s.io/podset-slice-size")


class Procedure:
    def __init__(self, request: Request, target: Target, mount: Path | None, say: Say) -> None:
        """`request.name` begins the name of each release. Nothing is installed yet."""
        self._say, self._releases = say, 0
        probe = request.with_set("training.engine=probe", "workload.max_workload_restarts=0", "workload.gpus=1")
        run = render(dataclasses.replace(probe, name=f"{request.name}-benchmark")).run  # the longest name
        if run.embedded:
            raise InputError("accept tests a cluster's nodes; for this machine, use `pilothouse run probe`")
        self._results = Results(run, mount)
        self.cluster = kube.connect(dataclasses.replace(target, namespace=request.namespace))
        self._target = dataclasses.replace(target, context=self.cluster.context, namespace=self.cluster.namespace)
        self._benchmark = dataclasses.replace(request, namespace=self.cluster.namespace).with_set("probe.burnIn=null")
        sets = [f"workload.timeLimit={run.resilience.startup_timeout_s + run.probe.burn_in_s + _PROBE_S}"]
        sets += ["tasSettings.topologyRequest=null"] * any(key in run.topology for key in _FOR_ALL)
        self._probe = dataclasses.replace(probe, namespace=self.cluster.namespace).with_set(*sets)
        self._one_node = render(self._probe.with_set(f"workload.gpus={run.platform.gpus_per_node}"))
        self._pool = read_pool(self.cluster, self._one_node)
        self.outcome = Acceptance(run=self._one_node.run, candidates=self._pool.nodes, started_at=time.time())

    def check_cluster(self) -> None:
        findings = examine(self.cluster, self._one_node)
        for finding in (finding for finding in findings if finding.level in ("warning", "error")):
            self._say(f"{finding.level}: {finding.message}; {finding.fix}")
        if any(finding.level == "error" for finding in findings):
            raise PilothouseError("nothing was tested, as the probe could never start (--skip-checks tries anyway)")

    def check_benchmark(self) -> None:
        run = check_plan(self._benchmark)[0].run
        if run.mode != "benchmark" or not (published := published_for(run)) or not published.same_model:
            raise InputError(
                "--recipe must be a benchmark for which NVIDIA has published a figure; `pilothouse recipes` lists "
                "them. Give other values with -f"
            )

    def probe_all(self) -> None:
        outcome, pool = self.outcome, self._pool
        usable = [node for node in pool.nodes if not node.obstacle]
        self._say(f"testing {len(usable)} of {counted(len(pool.nodes), 'node')}")
        for node in (node for node in usable if not pool.room[node.flavor]):
            outcome.skipped[node.name] = "The queue has no free quota for it"
        left, before = set[str](), None
        for _ in range(PASSES):
            judgement = outcome.judged()
            todo, sound = ({node.name for node in judgement.of(verdict)} - left for verdict in (UNTESTED, PASS))
            if (todo, sound) == before or judgement.problems:
                return
            before = (todo, sound)
            for flavor, room in pool.room.items():
                own = [node for node in usable if node.flavor == flavor]
                helpers = [node for node in own if node.name in sound]
                for batch in batches([node for node in own if node.name in todo], room, helpers):
                    gone = left | outcome.lost.keys()
                    if batch := [node for node in batch if node.name not in gone]:
                        left |= self._probe_batch(batch)

    def _probe_batch(self, batch: Batch) -> set[str]:
        """Returns the nodes that are not worth another try."""
        outcome, names = self.outcome, [node.name for node in batch]
        self._releases += 1
        request = _on(self._probe, str(self._releases), names)
        request = request.with_set(f"workload.gpus={len(batch) * outcome.run.gpus_per_node}")
        if outcome.run.platform.nodes_per_rack > 1 and all(node.rack for node in batch):
            request = request.with_values({"probe.racks": {node.name: node.rack for node in batch}})
        run = render(request).run
        racks = len({node.rack for node in batch if node.rack})
        self._say(f"{run.name}: {counted(len(batch), 'node')}" + f" in {counted(racks, 'rack')}" * bool(racks))
        with installed(self.cluster, request, self._target, self._say):
            end = probing.follow(self.cluster, run, self._say)
        survey, trouble = self._read(run, end.first_pod) if end.first_pod else (None, "")
        outcome.artifacts += [run.artifacts.url] * end.began
        outcome.surveys += [survey] if survey else []
        absent = set(names) - {node.name for node in (survey.nodes if survey else ())}
        nodes = read_nodes(self.cluster) if absent else {}
        down = {name for name in absent if name not in nodes or not_ready_since(nodes[name])}
        outcome.lost |= dict.fromkeys(down, "It went down during the probe")
        if end.vanished and end.silent not in down:
            outcome.lost[end.silent] = end.waiting.get(end.silent, "Its pod, which led the probe, stopped answering")
        for name in absent:
            general = "Its pod never joined the probe" if survey else f"The probe gave no results: {trouble or end.why}"
            outcome.skipped[name] = end.waiting.get(name, general) if survey or name == end.silent else general
        return absent if survey or not (down or end.silent) else {end.silent}

    def _read(self, run: Run, first_pod: str) -> tuple[Survey | None, str]:
        """Or why it cannot be read, if that is not the pod's doing."""
        location = self._results.of(run)
        try:
            folder = RunFolder.open(location)
        except PilothouseError as error:
            return None, str(error)
        own = [start for start in folder.starts if first_pod.replace("-", "").startswith(start.pod) and not start.index]
        if survey := read_survey(folder, own[-1]) if own else None:
            return survey, ""
        return None, "; ".join(folder.warnings)

    def run_benchmark(self, recipe: str, min_ratio: float) -> None:
        sound = [node.name for node in self.outcome.judged().of(PASS)]
        needed = render(self._benchmark).run.nodes
        if len(sound) < needed:
            why = f"Not run: it needs {counted(needed, 'node')}, and {len(sound)} passed."
            self.outcome.benchmark = Benchmark(recipe=recipe, reason=why)
            return
        request = _on(self._benchmark, "benchmark", sound)
        try:
            run = releases.train(self.cluster, request, self._target, self._say)
            self.outcome.artifacts.append(run.artifacts.url)
            judged = accept(report := report_for(self._results.of(run)), min_ratio)
            self.outcome.benchmark = Benchmark(recipe=recipe, passed=judged.passed, reason=judged.reason, report=report)
        except PilothouseError as error:
            self.outcome.benchmark = Benchmark(recipe=recipe, reason=f"It gave no result: {error}.")


def _on(request: Request, suffix: str, nodes: list[str]) -> Request:
    chosen = (*request.set_files, ("targetNodes", " ".join(nodes)))  # too long for a command line
    return dataclasses.replace(request, name=f"{request.name}-{suffix}", set_files=chosen)


class Results:
    def __init__(self, run: Run, mount: Path | None) -> None:
        """Refuses now what could only be found after the tests."""
        if not run.artifacts.url:
            raise InputError("accept reads the results from a bucket; add --bucket NAME, or set PILOTHOUSE_BUCKET")
        self._mount = mount and at_home(mount)
        if not self._mount:
            open_storage(run.artifacts.url).children()
        elif self._mount.is_file() or not self._mount.parent.is_dir():  # the folder itself may come with the first pod
            raise InputError(f"--read-from {mount} is not a folder; name the one at which the bucket is mounted")

    def of(self, run: Run) -> str:
        path = run.artifacts.url.removeprefix("gs://").partition("/")[2]
        return str(self._mount / path) if self._mount else run.artifacts.url
