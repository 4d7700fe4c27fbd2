"""A smoke run on the cluster that `make e2e` names, and the user's script that breaks its nodes."""

import os
import re
import shlex
import subprocess
import time
from pathlib import Path

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import connect
from pilothouse.clients.kube_kinds import condition, dig, label, name_of
from pilothouse.clients.request import Target
from pilothouse.paths import CHART
from pilothouse.status.snapshot import ATTEMPT, INDEX, JOBSET_NAME
from pilothouse_keeper.objects import unix
from pilothouse_keeper.records import is_quarantined
from pilothouse_keeper.repairs import COMPONENT
from support.commands import cli

KUBECONFIG, FAULTS = (os.environ.get(f"PILOTHOUSE_TEST_{name}", "") for name in ("KUBECONFIG", "FAULTS"))
NAMESPACE = os.environ.get("PILOTHOUSE_TEST_NAMESPACE") or "default"
DEPLOY = shlex.split(os.environ.get("PILOTHOUSE_TEST_DEPLOY", ""))
STEPS = 30
PATIENCE_S = 1800  # a node may have to pull the image

# Each pod notes every second that it can still write, and tells what earlier pods have noted.
PRELUDE = """
mkdir -p "$ARTIFACT_DIR/writers"
(while date +%s >"$ARTIFACT_DIR/writers/.$PILOTHOUSE_POD_UID"; do
  mv "$ARTIFACT_DIR/writers/"{.,"$PILOTHOUSE_JOB_UID".}"$PILOTHOUSE_POD_UID"; sleep 1
done) &
echo "began $PILOTHOUSE_JOB_UID $(date +%s)"
tell() { for file in "$ARTIFACT_DIR"/writers/*; do echo "wrote ${file##*/} $(cat "$file")"; done; }
"""


def launcher(before_each_rank=":"):
    """The chart's own, with a line of shell in each rank."""
    start = 'python3 "${PILOTHOUSE_RUNTIME}" rank'
    text = (CHART / "launcher.sh").read_text().replace("exec torchrun", PRELUDE + "torchrun")
    script = shlex.quote(f'{before_each_rank}\nexec {start} "$@"')
    return text.replace(start, f"bash -c {script} rank") + "tell\n"


def until(look, what, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (found := look()):
        assert time.monotonic() < deadline, f"waited {patience_s} s for {what}"
        time.sleep(0.5)
    return found


class Site:
    def __init__(self):
        self.cluster = connect(Target(kubeconfig=Path(KUBECONFIG), namespace=NAMESPACE))
        self.undo = []

    def cli(self, *words):
        return cli(*words, "--kubeconfig", KUBECONFIG, "-n", NAMESPACE)

    def fault(self, verb, node):
        subprocess.run(
            [FAULTS, verb, node], check=True, timeout=PATIENCE_S, env=os.environ | {"KUBECONFIG": KUBECONFIG}
        )

    def break_node(self, verb, node):
        """Returns the time from which it is not ready."""
        self.undo.append(lambda: self.restore(verb, node))
        self.fault(verb, node)
        return unix(until(lambda: condition(self.node(node), "Ready", "Unknown"), "NotReady")["lastTransitionTime"])

    def restore(self, verb, node):
        if not condition(self.node(node), "Ready"):
            self.fault({"kill": "start", "cut": "mend"}[verb], node)
            until(lambda: condition(self.node(node), "Ready"), f"{node} to be ready")

    def node(self, name):
        return self.cluster.get(kinds.NODE, name)

    def quarantined(self):
        return {name_of(node) for node in self.cluster.items(kinds.NODE) if is_quarantined(node)}

    def keeper(self):
        found = self.cluster.items(kinds.DEPLOYMENT, fields=f"metadata.name={COMPONENT}", namespace="")
        return found[0] if found else None

    def keeper_pods(self):
        return self.cluster.items(kinds.POD, labels=f"app.kubernetes.io/name={COMPONENT}", namespace="")


class Run:
    def __init__(self, site, name, folder, *sets, script=None):
        self.site, self.name = site, name if name.startswith("e2e-") else f"e2e-{name}-{int(time.time()) % 10**6}"
        (folder / "launcher.sh").write_text(script or launcher())
        values = ("training.mode=train", f"training.steps={STEPS}", "training.checkpoint.interval=4", *sets)
        words = [word for value in (*values, "workload.arguments={train.step_delay_s=1}") for word in ("--set", value)]
        site.undo.append(lambda: site.cli("delete", self.name, "--yes", "--wait"))
        result = site.cli(
            "deploy",
            "smoke",
            "--name",
            self.name,
            *DEPLOY,
            *words,
            "--set-file",
            f"workload_launcher={folder}/launcher.sh",
        )
        assert result.code == 0, result.err

    def pods(self, phase="Running"):
        """By index."""
        found = self.site.cluster.items(kinds.POD, labels=f"{JOBSET_NAME}={self.name}", fields=f"status.phase={phase}")
        return {int(label(pod, INDEX)): pod for pod in found}

    def nodes(self, phase="Running"):
        return {index: pod["spec"]["nodeName"] for index, pod in sorted(self.pods(phase).items())}

    def status(self):
        return self.site.cli("status", self.name, "--json").json

    def until_saved(self):
        """Returns its nodes."""
        until(lambda: (self.status()["step"] or 0) > 5, "the first checkpoint")
        return self.nodes()

    def until_running_without(self, node):
        """Returns when the last pod's container started."""

        def started():
            pods = [pod for pod in self.pods().values() if pod["spec"]["nodeName"] != node]
            whole = len(pods) == 2 and len({label(pod, ATTEMPT) for pod in pods}) == 1
            times = [dig(pod["status"]["containerStatuses"][-1], "state", "running", "startedAt") for pod in pods]
            return whole and all(times) and max(map(unix, times))

        return until(started, f"pods to run without {node}")

    def until_finished(self):
        return until(lambda: (state := self.status())["finished"] and state, "the run to end")

    def log(self, index):
        return b"\n".join(self.site.cluster.log(name_of(self.pods("Succeeded")[index]), "workload")).decode()

    def final_loss(self):
        state = self.until_finished()
        assert state["succeeded"], state["sentence"]
        return re.search(rf"iteration +{STEPS}/.*lm loss: (\S+)", self.log(1))[1]

    def overlapping_writers(self):
        """Pods of earlier attempts that could still write once the last had begun."""
        job, began = re.search(r"began (\S+) (\d+)", log := self.log(1)).groups()
        earlier = [(name, int(at)) for name, at in re.findall(r"wrote (\S+) (\d+)", log) if not name.startswith(job)]
        assert earlier
        return [name for name, at in earlier if at >= int(began)]

    def events(self):
        found = self.site.cluster.items(kinds.EVENT, fields=f"involvedObject.name={self.name},source={COMPONENT}")
        return [event["reason"] for event in found]
