"""Each command and each function of `pilothouse.api`, on a small run and on a month's, in a bucket and on a cluster.

`python benchmarks/bench_commands.py report api.plan`, with tests/ on PYTHONPATH, times only those that begin so.
"""

import contextlib
import dataclasses
import importlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness import Figure

from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import render
from support import ROOT
from support.apiserver import ApiServer
from support.proxy import Proxy
from support.stored_month import MemoryBucket, Size, objects_of

RECIPE = "llama3-8b-bf16"
SIZES = (  # steps, pods, attempts, sources, tasks, scorings, checkpoints, parts, and a part's documents
    Size("small", 1000, 2, 2, 2, 2, 2, 4, 2, 10_000),
    Size("month", 120_000, 512, 30, 100, 60, 40, 400, 500, 4_000_000),
)
# In this order, since the last ones change the release.
COMMANDS = """
recipes
plan {recipe}
plan {recipe} --suggest
plan {recipe} --measured {url}
render {recipe}
command {recipe}
matrix expand {matrix}
rehearse {recipe} --dry-run
report {url}
report {url} --json
report {url} --csv
report {url} --html {out}/page.html
compare {url} {small}
diagnose {url}
logs {url} --tail 100
logs {url}
checkpoints {url}
data {url} --step {step}
prepared {url}
artifacts {url}
artifacts {url} --files
artifacts {url} --only *.yaml --fetch {out}/fetched
doctor {recipe} {cluster}
deploy {recipe} --name y --skip-checks {cluster}
rerun {url} --name z --dry-run {cluster}
branch {url} --set training.decay=1 --dry-run {cluster}
export {url} --set volumes.mounts={{gs://text:/text}} --dry-run {cluster}
evaluate x --step {step} --set evaluator.nodePool=other {cluster}
list {cluster}
status x {kubelet}
logs x --tail 100 {kubelet}
nodes {cluster}
heal x --dry-run {cluster}
update x --set training.learningRate=1e-4 --skip-checks --dry-run {cluster}
rollback x --step {step} --dry-run {cluster}
api.plan({values})
api.deploy({values}, name='w', checks=False, {target})
api.report('{url}')
api.compare(['{url}', '{small}'])
api.branch('{url}', {{'training.decay': 1}}, dry_run=True, {target})
api.status('x', {target})
pause x {cluster}
resume x {cluster}
delete x --yes --now {cluster}
""".strip().splitlines()


def measure(only: Sequence[str] = ("",)) -> Iterator[Figure]:
    with runs() as (bucket, words):
        for command in (each for each in COMMANDS if each.startswith(tuple(only))):
            (small_s, small), (month_s, month) = (cost(command.format(**each), bucket) for each in words)
            name = command.partition("(")[0].replace(" {cluster}", "").replace(" {kubelet}", "")
            yield Figure(f"`{name}`, month over small", month_s / small_s, "x", None, f"{month} against {small}")


def cost(command: str, bucket: MemoryBucket) -> tuple[float, str]:
    """CPU seconds of the process and its children, and those in words with what it asked of the bucket."""
    is_api = command.startswith("api.")
    argv = ["-c", f"from pilothouse import api; {command}"] if is_api else ["-m", "pilothouse", *shlex.split(command)]
    env = os.environ | {"STORAGE_EMULATOR_HOST": bucket.url, "HF_HUB_OFFLINE": "1"}
    bucket.answers.clear()
    before = os.times()
    done = subprocess.run(
        [sys.executable, *argv], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    after = os.times()
    if done.returncode != command.startswith("doctor"):  # the test cluster lacks what it looks for
        raise RuntimeError(f"{command[:200]}: {done.stderr[-600:]}")
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    traffic = f" ({len(bucket.answers):,} requests, {sum(bucket.answers) / 1e6:,.1f} MB)" if bucket.answers else ""
    return cpu_s, f"{cpu_s:.1f} s{traffic}"


@contextlib.contextmanager
def runs() -> Iterator[tuple[MemoryBucket, list[dict[str, Any]]]]:
    """The bucket, and for each size what to put into COMMANDS."""
    sys.path.append(str(ROOT / "tests/operate"))
    rig, doctor = map(importlib.import_module, ("operate_rig", "test_doctor_command"))
    with contextlib.ExitStack() as stack:
        objects: dict[str, bytes | int] = {}
        words: list[dict[str, Any]] = []
        for size in SIZES:
            out = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            api = stack.enter_context(ApiServer(out))
            proxy = stack.enter_context(Proxy(api))
            request = dataclasses.replace(request_for(RECIPE, None), name="x").with_values(size.values)
            rendered = render(request)
            stored = next(each for each in rendered.of_kind("ConfigMap") if "values.json" in each.get("data", ()))
            objects |= objects_of(size, rendered.run, stored["data"]["values.json"].encode())
            rig.helm.install(request, doctor.Target(kubeconfig=api.kubeconfig, namespace="default"))
            run = rig.FakeRun(api, "default", rendered, create=False)
            run.begin(stage := rendered.run.training_stage.name)
            run.job(size.pods, stage)
            for index in range(size.pods):
                api.create(doctor.node(index))
                pod = run.pod(index, stage=stage)
            proxy.write(pod["metadata"]["name"], *(rig.step_line(n, total=size.steps) for n in range(1, 400)))
            (out / "values.yaml").write_text(json.dumps(size.values))
            words.append(
                {
                    "recipe": f"{RECIPE} -f {out}/values.yaml",
                    "values": f"{RECIPE!r}, {size.values}",
                    "matrix": ROOT / "matrices/a4x-405b-layouts.yaml",
                    "url": rendered.run.artifacts.url,
                    "small": words[0]["url"] if words else rendered.run.artifacts.url,
                    "step": size.steps * 3 // 4,
                    "out": out,
                    "cluster": f"--kubeconfig {api.kubeconfig}",
                    "kubelet": f"--kubeconfig {proxy.kubeconfig}",
                    "target": f"kubeconfig='{api.kubeconfig}'",
                }
            )
        yield stack.enter_context(MemoryBucket(objects)), words


if __name__ == "__main__":
    for figure in measure(sys.argv[1:] or [""]):
        print(f"{figure.name}: {figure.value:.1f} x, {figure.detail}", flush=True)
