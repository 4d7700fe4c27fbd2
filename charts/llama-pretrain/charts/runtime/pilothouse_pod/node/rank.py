"""One rank's start: bind it to its NUMA node, wrap it in a profiler if asked, and become the trainer."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.command import numa_binding, profiler
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records.exit_codes import refuse


def become_trainer(pod: Pod, overrides: Sequence[str]) -> int:
    """Returns only if the trainer cannot be started."""
    run, facts = pod.run, pod.facts()
    command = trainer_command(run, overrides, facts)
    argv = command.argv
    wrapper = profiler(run, int(os.environ.get("RANK", 0)), facts.output)
    if not argv:
        return refuse("the custom engine has no trainer for `rank` to start; use another training.engine")
    if not os.path.exists(argv[0]):
        other = ", or set training.configSource=library" if command.entry else ""
        return refuse(f"there is no {argv[0]} in this image; check workload.image and training.entrypoint{other}")
    if wrapper and not shutil.which(wrapper[0]):
        return refuse("training.profile.nsys is set, and this image has no nsys")
    binding = numa_binding(run, int(os.environ.get("LOCAL_RANK", 0)))
    if binding and not (shutil.which(binding[0]) and subprocess.run([*binding, "true"]).returncode == 0):
        warning = f"[pilothouse] warning: `{' '.join(binding)}` does not work here, so this rank is not bound\n"
        print(warning, end="", flush=True)  # in one write, as the ranks share a pipe
        binding = []
    pod.rank_pids.mkdir(exist_ok=True)
    (pod.rank_pids / str(os.getpid())).touch()
    program = (str(pod.runtime), "entry", *overrides) if command.entry else argv
    words = [*binding, *wrapper, sys.executable, *program]
    return os.execvp(words[0], words)
