"""Running a bash script as the launcher, through the real chart, supervisor and local runner."""

import json
from dataclasses import dataclass
from pathlib import Path

import psutil

from pilothouse.clients.request import Request
from pilothouse.local.runner import LocalOutcome, Watcher, run_locally
from pilothouse_pod.records.artifact_format import LINE_TIME, StartId, attempts

STEP = " [2026-01-01 00:00:00] iteration $1/ 100 | elapsed time per iteration (ms): 100.0 | lm loss: 2.0E+00 |"
PRELUDE = f"""step() {{ echo "{STEP}"; }}
# Waits for every pod's launcher, as torchrun does. A pod that hears of a failure sooner never starts its own.
meet() {{
  local mark="$ARTIFACT_DIR/.met-$PILOTHOUSE_RESTART_ATTEMPT"
  touch "$mark-$JOB_COMPLETION_INDEX"
  for i in $(seq 0 $((NNODES - 1))); do until [[ -e "$mark-$i" ]]; do sleep 0.02; done; done
}}
"""


class Recorder(Watcher):
    def __init__(self):
        self.pods, self.text = [], {}

    def started(self, stage, attempt, pods):
        self.pods += pods

    def output(self, pod, lines):
        self.text[pod] = self.text.get(pod, "") + lines.decode(errors="replace")


@dataclass
class Finished:
    outcome: LocalOutcome
    out: Path
    watcher: Recorder

    @property
    def attempts(self):
        """For each attempt, its pods' folders."""
        starts = [StartId.of(str(path.relative_to(self.out))) for path in self.out.glob("pods/*/*")]
        return [[self.out / start.folder for start in group] for group in attempts(starts)]

    def log(self, index=0, attempt=-1):
        segments = sorted(self.attempts[attempt][index].glob("log-*.txt"))
        return LINE_TIME.sub(b"", b"".join(path.read_bytes() for path in segments)).decode()

    def record(self, name, index=0, attempt=-1):
        return json.loads((self.attempts[attempt][index] / name).read_text())

    def console(self, index=0):
        return self.watcher.text[[pod for pod in self.watcher.pods if pod.index == index][-1]]

    @property
    def exit_codes(self):
        return [pod.exit_code for pod in self.watcher.pods]

    @property
    def leftovers(self):
        return [process for pod in self.watcher.pods for process in pod.members()]


def run_request(request, out, watcher=None):
    watcher = watcher or Recorder()
    return Finished(run_locally(request, out, watcher), out, watcher)


def run_script(script, out, values=None, watcher=None, pods=2):
    base = {"platform": "local", "training.engine": "custom", "workload.gpus": 2 * pods}
    request = Request(name="test").with_values({**base, "workload_launcher": PRELUDE + script, **(values or {})})
    return run_request(request, out, watcher)


def processes_mentioning(text):
    """Live processes with `text` in their environment, such as an artifact folder."""
    found = []
    for process in psutil.process_iter(["environ"]):
        if any(text in value for value in (process.info["environ"] or {}).values()):
            found.append(process)
    return found
