"""What a pod does before it starts the launcher. Each part may block, so the supervisor runs this in a thread."""

import socket
import time
from collections.abc import Callable
from pathlib import Path

from pilothouse_pod import checkpoints, hub
from pilothouse_pod.artifact_format import FATAL, FAULT, Failure
from pilothouse_pod.engines.command import Command
from pilothouse_pod.pod import Pod
from pilothouse_pod.preflight import check_hardware
from pilothouse_pod.stages import missing_input


class Preparation:
    def __init__(self, pod: Pod, command: Command, env: dict[str, str], say: Callable[[str], None]) -> None:
        self.env = dict(env)  # the launcher's, once `run` has returned
        self.attempt_mark: Path | None = None
        self._pod, self._command, self._say = pod, command, say

    def run(self) -> Failure | None:
        pod = self._pod
        if not pod.stage.trains:
            return None
        return (
            (check_hardware(pod.run, self.env) if pod.run.check_hardware else None)
            or (self._inputs() if pod.index == 0 else None)
            or (self._checkpoints() if pod.index == 0 and pod.run.checkpoint.folder else None)
            or hub.prepare(self._command, self.env, pod.run.user_env, pod.scratch / "hub", self._say)
            or wait_for_name(self.env["MASTER_ADDR"], pod.run.resilience.dns_timeout_s, self._say)
        )

    def _inputs(self) -> Failure | None:
        """Megatron would start from random weights, or die only after every rank has loaded the model."""
        run = self._pod.run
        missing = [f"{path}.idx" for path in run.data.paths if path[0] == "/" and not Path(f"{path}.idx").exists()]
        folder, other = run.checkpoint.folder, run.checkpoint.load_from
        if run.engine == "custom":
            return None
        if reason := missing_input(run):
            summary = f"{reason}."
        elif missing and not run.dry_run:
            summary = f"There is no {missing[0]}; correct training.data.paths."
        elif other not in ("", folder) and not any(
            checkpoints.has_checkpoint(Path(path)) for path in (other, folder) if path
        ):
            summary = f"There is no checkpoint in {other}; correct training.checkpoint.loadFrom."
        else:
            return None
        return Failure(cause="missing_input", kind=FATAL, summary=summary)

    def _checkpoints(self) -> Failure | None:
        """Pod 0 alone does this. No rank starts before it is done, because torchrun waits for every node."""
        pod, run = self._pod, self._pod.run
        folder = Path(run.checkpoint.folder)
        try:
            if run.engine in ("bridge", "smoke"):
                for note in checkpoints.repair(folder):
                    self._say(note)
            earlier, self.attempt_mark = checkpoints.count_attempt(folder, pod.jobset_uid, pod.uid)
        except ValueError as error:
            advice = (
                "Restore the checkpoint or its tracker file, or start afresh with another training.checkpoint.folder."
            )
            return Failure(cause="checkpoint_damaged", kind=FATAL, summary=f"{error}.", advice=advice)
        except OSError as error:
            return Failure(
                cause="checkpoint_folder_unwritable",
                kind=FAULT,
                summary=f"The checkpoint folder {folder} cannot be written.",
                evidence=str(error),
                advice="Give workload.serviceAccountName roles/storage.objectUser on the bucket, or free space.",
            )
        if run.mode == "train" and earlier >= run.resilience.max_attempts_without_progress:
            return Failure(
                cause="no_progress",
                kind=FATAL,
                summary=f"Giving up: {earlier} attempts in a row failed with no new checkpoint.",
                advice="`pilothouse diagnose` shows why they failed. Mend that, and deploy again with the same folder; "
                "or raise resilience.maxAttemptsWithoutProgress.",
            )
        return None


def wait_for_name(
    name: str, timeout_s: float, say: Callable[[str], None], resolve: Callable[[str, None], object] = socket.getaddrinfo
) -> Failure | None:
    """Rank 0 has no DNS record until its pod has an address."""
    deadline, waiting = time.monotonic() + timeout_s, False
    while True:
        try:
            resolve(name, None)
            return None
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline:
                return Failure(
                    cause="dns_timeout",
                    kind=FAULT,
                    summary=f"Rank 0's name {name} did not resolve in {timeout_s:g} s.",
                    evidence=str(error),
                    advice="See if pod 0 has started, check network.clusterDomain, or raise resilience.dnsTimeout.",
                )
        if not waiting:
            say(f"waiting up to {timeout_s:g} s for rank 0's name {name}")
            waiting = True
        time.sleep(min(1, timeout_s / 4))
