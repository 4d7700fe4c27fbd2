"""A smoke run on the cluster that `make e2e` names, and the user's script that breaks its nodes."""

import contextlib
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

KUBECONFIG = os.environ.get("PILOTHOUSE_TEST_KUBECONFIG", "")
FAULTS = os.environ.get("PILOTHOUSE_TEST_FAULTS", "")
NAMESPACE = os.environ.get("PILOTHOUSE_TEST_NAMESPACE") or "default"
DEPLOY = shlex.split(os.environ.get("PILOTHOUSE_TEST_DEPLOY", ""))
STEPS = 30
VALUES = (
    "training.mode=train",
    f"training.steps={STEPS}",
    "training.checkpoint.interval=4",
    "workload.arguments={train.step_delay_s=1}",
    # On nodes that share busy CPUs, the probe may find one slow. Its quarantine would use up the test's only spare.
    "checks.probe=false",
)
TIMEOUT_S = 1800  # a node may have to pull the image

# Each pod writes the time to a file every second. At its end it prints the last time that each pod wrote.
PRELUDE = """
mkdir -p "$ARTIFACT_DIR/writers"
(while date +%s >"$ARTIFACT_DIR/writers/.$PILOTHOUSE_POD_UID"; do
  mv "$ARTIFACT_DIR/writers/"{.,"$PILOTHOUSE_JOB_UID".}"$PILOTHOUSE_POD_UID"; sleep 1
done) &
echo "began $PILOTHOUSE_JOB_UID $(date +%s)"
print_writers() { for file in "$ARTIFACT_DIR"/writers/*; do echo "wrote ${file##*/} $(cat "$file")"; done; }
"""


def launcher(before_each_rank=":"):
    """The chart's launcher, which first runs some shell in each rank."""
    start = 'python3 "${PILOTHOUSE_RUNTIME}" rank'
    text = (CHART / "launcher.sh").read_text().replace("exec torchrun", PRELUDE + "torchrun")
    script = shlex.quote(f'{before_each_rank}\nexec {start} "$@"')
    return text.replace(start, f"bash -c {script} rank") + "print_writers\n"


def until(check, what, timeout_s=TIMEOUT_S, every_s=0.5):
    """Returns the first true result of `check`."""
    deadline = time.monotonic() + timeout_s
    while not (found := check()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(every_s)
    return found


class Site:
    def __init__(self):
        self.cluster = connect(Target(kubeconfig=Path(KUBECONFIG), namespace=NAMESPACE))
        self.cleanup = contextlib.ExitStack()  # if one step fails, the rest still run

    def cli(self, *words):
        return cli(*words, "--kubeconfig", KUBECONFIG, "-n", NAMESPACE)

    def delete(self, name):
        result = self.cli("delete", name, "--yes", "--wait")
        assert result.code == 0, result.err

    def fault(self, verb, node):
        subprocess.run([FAULTS, verb, node], check=True, timeout=TIMEOUT_S, env=os.environ | {"KUBECONFIG": KUBECONFIG})

    def break_node(self, verb, node):
        """Returns the time from which it is not ready."""
        self.cleanup.callback(self.restore, verb, node)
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
        self.site = site
        self.name = name if name.startswith("e2e-") else f"e2e-{name}-{int(time.time()) % 10**6}"
        (folder / "launcher.sh").write_text(script or launcher())
        flags = [f"--set={value}" for value in (*VALUES, *sets)]
        site.cleanup.callback(site.cli, "delete", self.name, "--yes", "--wait")
        result = site.cli(
            "deploy",
            "smoke",
            "--name",
            self.name,
            *DEPLOY,
            *flags,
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

    def until(self, check, what):
        """Like `until`, but fails at once, with the run's status, if the run ends first."""

        def check_while_running():
            found = check()
            if not found:
                status = self.status()
                assert not status["finished"], f"the run ended while the test waited for {what}: {status['sentence']}"
            return found

        return until(check_while_running, what)

    def until_saved(self):
        """Returns its nodes."""
        self.until(lambda: (self.status()["step"] or 0) > 5, "the first checkpoint")
        return self.nodes()

    def until_running_without(self, node):
        """Returns when the last pod's container started."""

        def started():
            pods = [pod for pod in self.pods().values() if pod["spec"]["nodeName"] != node]
            if len(pods) != 2 or len({label(pod, ATTEMPT) for pod in pods}) != 1:
                return None
            times = [dig(pod["status"]["containerStatuses"][-1], "state", "running", "startedAt") for pod in pods]
            return max(map(unix, times)) if all(times) else None

        return self.until(started, f"pods to run without {node}")

    def until_finished(self):
        until(lambda: self.status()["finished"], "the run to end")
        return self.status()

    def log(self, index):
        return b"\n".join(self.site.cluster.log(name_of(self.pods("Succeeded")[index]), "workload")).decode()

    def final_loss(self):
        state = self.until_finished()
        assert state["succeeded"], state["sentence"]
        return re.search(rf"iteration +{STEPS}/.*lm loss: (\S+)", self.log(1))[1]

    def overlapping_writers(self):
        """Pods of earlier attempts that could still write once the last had begun."""
        log = self.log(1)
        job, began = re.search(r"began (\S+) (\d+)", log).groups()
        earlier = [(name, int(at)) for name, at in re.findall(r"wrote (\S+) (\d+)", log) if not name.startswith(job)]
        assert earlier
        return [name for name, at in earlier if at >= int(began)]

    def events(self):
        found = self.site.cluster.items(kinds.EVENT, fields=f"involvedObject.name={self.name},source={COMPONENT}")
        return [event["reason"] for event in found]
