"""A phase's last seconds. Kueue gives its nodes to whoever waits when it ends, so the next phase must queue before."""

import contextlib
import os

from pilothouse_pod.node import sockets
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records.chain import HAND_OVER_PORT

WAIT_S = 20  # the controller asks every 2 s


def hand_over(pod: Pod) -> str:
    """Call it after a success. It tells the controller so, and waits until that has acted. Returns a warning or ""."""
    if pod.index or not (pod.stage.trains and pod.run.phase.name and pod.run.queue) or pod.run.embedded:
        return ""
    with contextlib.suppress(OSError), sockets.listen("", int(os.environ["MASTER_PORT"]) + HAND_OVER_PORT) as server:
        server.settimeout(WAIT_S)
        with server.accept()[0] as controller:
            controller.settimeout(WAIT_S)
            controller.sendall(pod.jobset_uid.encode())
            controller.recv(1)
        return ""
    return "warning: the controller did not reach this pod, so another job may get its nodes before the next phase"
