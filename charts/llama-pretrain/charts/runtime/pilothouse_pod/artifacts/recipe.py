"""values.yaml and launcher.sh, from which `pilothouse rerun` starts the same run."""

import contextlib
import json
import os
from pathlib import Path

from pilothouse_pod.formats.recipe import LAUNCHER_FILE, LEFT_OUT, VALUES_FILE, pinned, without_secrets, yaml_lines
from pilothouse_pod.node.pod import Pod


def image_id(pod: Pod) -> str:
    """As the kubelet gives it. Empty until the keeper has copied it to the pod's annotation."""
    with contextlib.suppress(OSError):
        return (pod.runtime.parent / "image-id").read_text(errors="replace").strip()[:500]
    return ""


def recipe_files(pod: Pod, image: str) -> dict[str, bytes]:
    run, given = pod.run, pod.runtime.parent / "values.json"
    if pod.index or not (run.stages and run.training_stage.trains and given.exists()):
        return {}
    # A fraction stays text, which the chart takes too: Python and Helm would spell it differently.
    tree, left_out, redactor = without_secrets(
        json.loads(given.read_bytes(), parse_float=str), os.environ, run.secret_env
    )
    if not run.embedded:
        tree["workload"]["image"] = pinned(run.image, image)
    lines = [f"# The values of {run.name}. `pilothouse rerun` on this folder starts it again."]
    lines += [LEFT_OUT + ", ".join(left_out)] * bool(left_out)
    files = {VALUES_FILE: "\n".join([*lines, *yaml_lines(tree), ""]).encode(errors="replace")}
    with contextlib.suppress(OSError):
        files[LAUNCHER_FILE] = redactor.data(Path(os.environ["PILOTHOUSE_LAUNCHER"]).read_bytes())
    return files
