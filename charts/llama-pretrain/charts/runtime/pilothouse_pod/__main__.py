"""The pod's entry points: `supervise` is the container's command, and it starts `rank` or `stage` OVERRIDES…

A rank of the bridge engine goes on as `entry`. `evaluate` is the command of the pod that scores benchmarks.
"""

import dataclasses
import json
import os
import signal
import sys
import traceback
from pathlib import Path

if not __package__:
    # Run as a folder, which puts that folder on the path in place of the one that holds the package.
    sys.path[0] = os.path.dirname(os.path.abspath(sys.path[0]))

from pilothouse_pod.node.pod import Past, Pod
from pilothouse_pod.records import jsonform, profile_requests
from pilothouse_pod.records.exit_codes import INTERRUPTED


def _was_told_to_stop() -> bool:
    """The kernel drops a signal for which a container's first process has no handler yet.

    The pod would then train on for its whole grace period, and hold up the restart. Its preStop hook leaves this file
    before the signal is sent, and our handler here lasts until the supervisor sets its own.
    """
    signal.signal(signal.SIGTERM, lambda *_: os._exit(INTERRUPTED))
    return Path(os.environ["PILOTHOUSE_SCRATCH_DIR"], "stopping").exists()


def _write_run() -> Past:
    """Once for the pod. Its ranks and stages read the result."""
    from pilothouse_pod.node import changes
    from pilothouse_pod.node.past import resolve_with_past

    allocation, past = changes.mounted(), Past()
    try:
        run, past = resolve_with_past(allocation, os.environ.get("JOB_UUID", ""))
    except Exception as error:  # a fault of ours, which every restart would meet again
        traceback.print_exc()
        run = dataclasses.replace(allocation.run, refusals=(f"Pilothouse failed on them with {error!r:.200}",))
    Path(os.environ["PILOTHOUSE_RUN_FILE"]).write_bytes(jsonform.dump(run))
    return past


def main(role: str = "", *overrides: str) -> int:
    if role == "backlog":
        from pilothouse_pod.stages.backlog import serve

        serve()
    if role == "profile" and "PILOTHOUSE_SCRATCH_DIR" in os.environ:  # `pilothouse profile` starts it in a live pod
        known = jsonform.load(profile_requests.Trace, json.loads(overrides[0]))
        print(jsonform.dump(profile_requests.ask(Path(os.environ["PILOTHOUSE_SCRATCH_DIR"]), known, 15)).decode())
        return 0
    if role not in ("supervise", "rank", "entry", "stage", "evaluate") or "PILOTHOUSE_RUN_FILE" not in os.environ:
        print("This runs inside a pod of the chart; `pilothouse run` starts one on this machine.", file=sys.stderr)
        return 2
    past = Past()
    if role in ("supervise", "evaluate"):
        if _was_told_to_stop():
            return INTERRUPTED
        past = _write_run()
    pod = Pod.from_env(os.environ)
    if role == "supervise" and pod.run.plugin:
        from pilothouse_pod.node.secrets import write_plugin

        write_plugin(pod, past.allocation)
    if role == "rank":
        from pilothouse_pod.node.rank import become_trainer

        return become_trainer(pod, overrides)
    if role == "entry":
        from pilothouse_pod.engines import trainer_command
        from pilothouse_pod.engines.bridge.entry import enter

        return enter(pod.run, trainer_command(pod.run, overrides, pod.facts()), overrides)
    if role == "evaluate":
        from pilothouse_pod.stages.evaluation import run_evaluation

        return run_evaluation(pod, overrides)
    if role == "stage":
        from pilothouse_pod.checkpoints import holding, resume_point
        from pilothouse_pod.stages.export import run_export
        from pilothouse_pod.stages.preparation import run_stage

        name, facts = pod.stage.name, pod.facts()
        if name == "data" and pod.run.evaluation.tasks:
            from pilothouse_pod.stages.evaluation_programs import fetch_before_training

            code = fetch_before_training(pod)
            if code or (pod.run.task == "pretrain" and not (pod.run.data.own or pod.run.validation.sets)):
                return code
        if name != "export":
            return run_stage(pod.run, name, overrides, facts)
        code = run_export(pod.run, overrides, facts)
        holding.settle(resume_point.store_of(pod.run), pod.run, exported=code == 0)
        return code
    from pilothouse_pod.supervisor.loop import Supervisor

    # A normal exit would wait for a thread that is resolving a name.
    os._exit(Supervisor(dataclasses.replace(pod, past=past)).supervise())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
