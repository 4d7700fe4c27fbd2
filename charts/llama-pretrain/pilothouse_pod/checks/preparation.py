"""What a pod does before it starts the launcher. Each part may block, so the supervisor runs this in a thread."""

import contextlib
import socket
import time
from collections.abc import Callable
from pathlib import Path

from pilothouse_pod.artifacts.records import installed_version
from pilothouse_pod.checkpoints import megatron
from pilothouse_pod.checkpoints.attempts import count_attempt
from pilothouse_pod.checkpoints.nemo import steps_done
from pilothouse_pod.checks.hardware import check_hardware
from pilothouse_pod.checks.inputs import check_weights, measure_data
from pilothouse_pod.engines.command import Command, Site
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.engines.schedule import load_folder
from pilothouse_pod.formats.artifact_format import FATAL, FAULT, Failure
from pilothouse_pod.node import hub
from pilothouse_pod.node.pod import Pod

KNOWN_RELEASES = ("0.5.0", "0.5.1", "0.6.0", "0.6.2", "0.8.0")  # docs/testing.md says what has run on each


class Preparation:
    def __init__(self, pod: Pod, command: Command, env: dict[str, str], say: Callable[[str], None]) -> None:
        self.env = dict(env)  # the launcher's, once `run` has returned
        self.attempt_mark: Path | None = None
        self.finished = False  # an earlier attempt saved the last step
        self._pod, self._command, self._say = pod, command, say

    def run(self) -> Failure | None:
        pod, run = self._pod, self._pod.run
        if run.engine == "bridge" and pod.index == 0:
            self._check_release()
        if not pod.stage.trains or self._is_finished():
            return None
        return (
            (check_hardware(run, self.env) if run.check_hardware else None)
            or (check_weights(run) if pod.index == 0 and engine_of(run).built_in else None)
            or (measure_data(pod, self._say) if run.preset else None)
            or (self._checkpoints() if pod.index == 0 and run.checkpoint.folder else None)
            or hub.prepare(self._command, self.env, run.user_env, pod.scratch / "hub", self._say)
            or wait_for_name(self.env["MASTER_ADDR"], run.resilience.dns_timeout_s, self._say)
        )

    def _check_release(self) -> None:
        release = installed_version("megatron-bridge")
        if release and release.partition("+")[0] not in KNOWN_RELEASES:
            self._say(
                f"warning: this image has megatron-bridge {release}, which Pilothouse does not know; it knows "
                f"{', '.join(KNOWN_RELEASES)}. Settings may be rejected, so try a few steps before a long run"
            )

    def _is_finished(self) -> bool:
        """Megatron would load the model only to find no samples left, and fail."""
        run, step = self._pod.run, None
        folder = run.checkpoint.folder
        if not engine_of(run).built_in or run.dry_run or not folder or load_folder(run, Site()) != folder:
            return False
        with contextlib.suppress(OSError):  # which pod 0 goes on to report
            step = steps_done(folder) if run.engine == "nemo2" else megatron.resume_step(Path(folder))
        self.finished = step is not None and step >= run.steps
        if self.finished:
            self._say(f"all {run.steps} steps are done: found a finished checkpoint from {folder} at iteration {step}")
            self._say("to train on, raise training.steps; to start afresh, choose another training.checkpoint.folder")
        return self.finished

    def _checkpoints(self) -> Failure | None:
        """Pod 0 alone does this. No rank starts before it is done, because torchrun waits for every node."""
        pod, run = self._pod, self._pod.run
        folder = Path(run.checkpoint.folder)
        try:
            if run.engine in ("bridge", "smoke"):
                for note in megatron.repair(folder):
                    self._say(note)
            earlier, self.attempt_mark = count_attempt(folder, pod.jobset_uid, pod.uid)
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
