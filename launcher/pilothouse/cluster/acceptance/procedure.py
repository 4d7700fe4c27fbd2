"""The steps of `pilothouse accept`: probe every node, try again those without a result, and run the benchmark."""

import dataclasses
import time
from pathlib import Path

from pilothouse.clients.request import Request, Target
from pilothouse.clients.run_folder import RunFolder, read_survey
from pilothouse.clients.storage import open_storage
from pilothouse.cluster.acceptance import probing
from pilothouse.cluster.acceptance.candidates import Batch, batches, read_pool
from pilothouse.cluster.acceptance.outcome import Acceptance, Benchmark
from pilothouse.cluster.doctor.examination import examine
from pilothouse.cluster.nodes import read_nodes
from pilothouse.errors import InputError, PilothouseError
from pilothouse.planning.cost.published import published_for
from pilothouse.releases.deploy import check_plan
from pilothouse.releases.driver import Driver, Notify
from pilothouse.report.build import report_for
from pilothouse.report.min_ratio import accept
from pilothouse.status.watching import look
from pilothouse.text import at_home
from pilothouse.values.rendering import render
from pilothouse_keeper.objects import not_ready_since
from pilothouse_pod.probe.node_verdicts import PASS, UNTESTED
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.survey import Survey
from pilothouse_pod.spec.run import Run

MAX_PASSES = 3
# The probe's time limit, beyond its start-up and burn-in. It frees the GPUs if this command is killed.
_PROBE_LIMIT_S = 3600
# Topology requests that a batch of arbitrary nodes could not meet.
_STRICT_TOPOLOGY = ("kueue.x-k8s.io/podset-required-topology", "kueue.x-k8s.io/podset-slice-size")


class Procedure:
    def __init__(self, request: Request, target: Target, mount: Path | None, notify: Notify) -> None:
        """Installs nothing yet. The name of each release will begin with `request.name`."""
        self._notify = notify
        self._release_count = 0
        probe = request.with_set("training.engine=probe", "workload.max_workload_restarts=0", "workload.gpus=1")
        run = render(dataclasses.replace(probe, name=f"{request.name}-benchmark")).run  # the longest name
        if run.embedded:
            raise InputError("accept tests a cluster's nodes; for this machine, use `pilothouse run probe`")
        self._results = _ResultFolders(run, mount)
        self._driver = Driver(dataclasses.replace(target, namespace=request.namespace), notify)
        self.cluster = self._driver.cluster
        self._benchmark = dataclasses.replace(request, namespace=self.cluster.namespace).with_set("probe.burnIn=null")
        sets = [f"workload.timeLimit={run.resilience.startup_timeout_s + run.probe.burn_in_s + _PROBE_LIMIT_S}"]
        if any(key in run.topology for key in _STRICT_TOPOLOGY):
            sets.append("tasSettings.topologyRequest=null")
        self._probe = dataclasses.replace(probe, namespace=self.cluster.namespace).with_set(*sets)
        self._one_node = render(self._probe.with_set(f"workload.gpus={run.platform.gpus_per_node}"))
        self._pool = read_pool(self.cluster, self._one_node)
        self.outcome = Acceptance(run=self._one_node.run, candidates=self._pool.nodes, started_at=time.time())

    def check_cluster(self) -> None:
        findings = examine(self.cluster, self._one_node)
        for finding in findings:
            if finding.level in ("warning", "error"):
                self._notify(f"{finding.level}: {finding.message}; {finding.fix}")
        if any(finding.level == "error" for finding in findings):
            raise PilothouseError("nothing was tested, as the probe could never start (--skip-checks tries anyway)")

    def check_benchmark(self) -> None:
        rendered, _ = check_plan(self._benchmark)
        published = published_for(rendered.run) if rendered.run.mode == "benchmark" else None
        if not (published and published.same_model):
            raise InputError(
                "--recipe must be a benchmark for which NVIDIA has published a figure; `pilothouse recipes` lists "
                "them. Give other values with -f"
            )

    def probe_all(self) -> None:
        usable = [node for node in self._pool.nodes if not node.obstacle]
        self._notify(f"testing {len(usable)} of {counted(len(self._pool.nodes), 'node')}")
        for node in usable:
            if not self._pool.capacity[node.flavor]:
                self.outcome.skipped[node.name] = "The queue has no free quota for it"
        given_up: set[str] = set()
        previous_pass = None
        for _ in range(MAX_PASSES):
            judgement = self.outcome.judged()
            untested = {node.name for node in judgement.of(UNTESTED)} - given_up
            passed = {node.name for node in judgement.of(PASS)} - given_up
            if (untested, passed) == previous_pass or judgement.problems:
                return
            previous_pass = (untested, passed)
            for flavor, capacity in self._pool.capacity.items():
                to_test = [node for node in usable if node.flavor == flavor and node.name in untested]
                partners = [node for node in usable if node.flavor == flavor and node.name in passed]
                for planned in batches(to_test, capacity, partners):
                    gone = given_up | self.outcome.lost.keys()
                    batch = [node for node in planned if node.name not in gone]
                    if batch:
                        given_up |= self._probe_batch(batch)

    def _probe_batch(self, batch: Batch) -> set[str]:
        """Returns the nodes that are not worth another try."""
        outcome, names = self.outcome, [node.name for node in batch]
        self._release_count += 1
        request = _on_nodes(self._probe, str(self._release_count), names)
        request = request.with_set(f"workload.gpus={len(batch) * outcome.run.gpus_per_node}")
        if outcome.run.platform.nodes_per_rack > 1 and all(node.rack for node in batch):
            request = request.with_values({"probe.racks": {node.name: node.rack for node in batch}})
        run = render(request).run
        racks = len({node.rack for node in batch if node.rack})
        in_racks = f" in {counted(racks, 'rack')}" if racks else ""
        self._notify(f"{run.name}: {counted(len(batch), 'node')}{in_racks}")
        with self._driver.temporary(request):
            end = probing.follow(self._driver, run)

        survey, read_error = self._read_survey(run, end.leader_uid) if end.leader_uid else (None, "")
        if end.started:
            outcome.artifacts.append(run.artifacts.url)
        absent = set(names)
        if survey:
            outcome.surveys.append(survey)
            absent -= {node.name for node in survey.nodes}
        nodes = read_nodes(self.cluster) if absent else {}
        down = {name for name in absent if name not in nodes or not_ready_since(nodes[name])}
        outcome.lost |= dict.fromkeys(down, "It went down during the probe")
        if end.leader_lost and end.silent_node not in down:
            default = "Its pod, which led the probe, stopped answering"
            outcome.lost[end.silent_node] = end.pod_problems.get(end.silent_node, default)
        why = "Its pod never joined the probe" if survey else f"The probe gave no results: {read_error or end.reason}"
        for name in absent:
            outcome.skipped[name] = end.pod_problems.get(name, why) if survey or name == end.silent_node else why
        if not survey and (down or end.silent_node):  # one node spoilt the batch, so the others get another try
            return {end.silent_node}
        return absent

    def _read_survey(self, run: Run, leader_uid: str) -> tuple[Survey | None, str]:
        """The probe's results, or else why this machine could not read them."""
        try:
            folder = RunFolder.open(self._results.location(run))
        except PilothouseError as error:
            return None, str(error)
        uid = leader_uid.replace("-", "")
        starts = [start for start in folder.starts if start.index == 0 and uid.startswith(start.pod)]
        survey = read_survey(folder, starts[-1]) if starts else None
        return survey, "" if survey else "; ".join(folder.warnings)

    def run_benchmark(self, recipe: str, min_ratio: float) -> None:
        passed = [node.name for node in self.outcome.judged().of(PASS)]
        needed = render(self._benchmark).run.nodes
        if len(passed) < needed:
            why = f"Not run: it needs {counted(needed, 'node')}, and {len(passed)} passed."
            self.outcome.benchmark = Benchmark(recipe=recipe, reason=why)
            return
        try:
            run = self._train(_on_nodes(self._benchmark, "benchmark", passed))
            self.outcome.artifacts.append(run.artifacts.url)
            report = report_for(self._results.location(run))
            result = accept(report, min_ratio)
            self.outcome.benchmark = Benchmark(recipe=recipe, passed=result.passed, reason=result.reason, report=report)
        except PilothouseError as error:
            self.outcome.benchmark = Benchmark(recipe=recipe, reason=f"It gave no result: {error}.")

    def _train(self, request: Request) -> Run:
        """Returns when the run has succeeded or failed. Raises PilothouseError if it cannot start, or is stuck."""
        rendered = render(request)
        run = rendered.run
        for finding in examine(self.cluster, rendered):
            if (finding.check, finding.level) in (("quota", "error"), ("racks", "warning")):
                raise PilothouseError(finding.message)
        last_status, last_change_at = "", time.monotonic()
        with self._driver.temporary(request):
            for snapshot in self._driver.snapshots(run.name):
                state, progress = look(self.cluster, snapshot)
                status = state.sentence
                if progress.step:
                    status += f" Step {progress.step} of {progress.total_steps}."
                if status != last_status:
                    last_status, last_change_at = status, time.monotonic()
                    self._notify(f"{run.name}: {status}")
                if state.finished:
                    break
                timeout_s = probing.GIVE_UP_S if state.waiting_helps is False else run.resilience.startup_timeout_s
                if time.monotonic() - last_change_at > timeout_s:
                    raise PilothouseError(state.sentence.rstrip("."))
        return run


def _on_nodes(request: Request, name_suffix: str, nodes: list[str]) -> Request:
    set_files = (*request.set_files, ("targetNodes", " ".join(nodes)))  # too long for a command line
    return dataclasses.replace(request, name=f"{request.name}-{name_suffix}", set_files=set_files)


class _ResultFolders:
    """Where this machine reads the runs' artifacts: in their bucket, or where that is mounted."""

    def __init__(self, run: Run, mount: Path | None) -> None:
        """Refuses a place that cannot be read, before the tests and not after them."""
        if not run.artifacts.url:
            raise InputError("accept reads the results from a bucket; add --bucket NAME, or set PILOTHOUSE_BUCKET")
        self._mount = at_home(mount) if mount else None
        if not self._mount:
            open_storage(run.artifacts.url).children()
        elif self._mount.is_file() or not self._mount.parent.is_dir():  # the first pod may create the folder itself
            raise InputError(f"--read-from {mount} is not a folder; name the one at which the bucket is mounted")

    def location(self, run: Run) -> str:
        path = run.artifacts.url.removeprefix("gs://").partition("/")[2]
        return str(self._mount / path) if self._mount else run.artifacts.url
