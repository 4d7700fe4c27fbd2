"""`pilothouse rerun`: an earlier run's values, in folders of their own."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pilothouse.clients import helm
from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import POD
from pilothouse.clients.request import Request, Target
from pilothouse.clients.run_folder import PODS, RunFolder
from pilothouse.clients.storage import NotFoundError, open_storage
from pilothouse.errors import InputError, PilothouseError
from pilothouse.status.snapshot import INDEX, JOBSET_NAME, NoSuchRun, location_of, looking_up, names_a_release, read_run
from pilothouse.text import MAX_FILE_BYTES, decoded
from pilothouse.values.inputs import checked_values
from pilothouse.values.origins import leaves
from pilothouse.values.rendering import Rendered, given_values
from pilothouse.yaml_files import parse_yaml
from pilothouse_keeper.objects import image_id
from pilothouse_pod.records.redaction import MASK
from pilothouse_pod.spec.recipe import LEFT_OUT, VALUES_FILE, pinned
from pilothouse_pod.spec.run import Run

_STAMP = r"-\d{4}-\d{6}$"


@dataclass(frozen=True, kw_only=True)
class Earlier:
    run: Run
    values: Request
    left_out: str = ""  # the secrets that it had


def find(run: str, target: Target) -> Earlier:
    """A release still has its tokens. One that Helm did not install is read from its artifact folder."""
    if names_a_release(run):
        with looking_up(run, target) as cluster:
            if not (found := read_run(cluster, run)):
                raise NoSuchRun(run, cluster.namespace)
            if len(run) <= 53 and helm.exists(run, target := dataclasses.replace(target, namespace=cluster.namespace)):
                return Earlier(run=found, values=_installed(cluster, found, target))
    return _stored(location_of(run, target))


def _installed(cluster: Cluster, run: Run, target: Target) -> Request:
    """Without what belongs to that one release, as in the chart's _recipe.tpl."""
    pods = cluster.items(POD, labels=f"{JOBSET_NAME}={run.name},{INDEX}=0")
    own: dict[str, object] = {"workload.image": pinned(run.image, next(filter(None, map(image_id, pods)), ""))}
    own |= {"training.finetune.prepared": None} if "finetune.prepared" in run.asked else {}
    if run.checkpoint.step and (run.checkpoint.rollback_id or not run.checkpoint.load_from):
        own |= {"training.checkpoint.step": None, "training.checkpoint.rollbackId": None}
    return Request(name=run.name).with_values(helm.values_of(run.name, target)).with_values(own)


def _stored(location: str) -> Earlier:
    folder = RunFolder.open(location)
    for start in reversed(folder.starts):
        if (entry := folder.files(start).get(VALUES_FILE)) and (record := folder.start(start)):
            try:  # the one at the top is what people edit
                data = folder.storage.read(VALUES_FILE, 0, MAX_FILE_BYTES + 1)
            except NotFoundError:
                data = folder.storage.read(entry.path, 0, MAX_FILE_BYTES + 1)
            text = decoded(data, source := folder.storage.url(VALUES_FILE))
            if not parse_yaml(checked_values(text, source), source):
                raise InputError(f"{source} holds no values; delete it, and the copy in {start.folder} is used")
            left_out = re.search(f"(?m)^{LEFT_OUT}(.*)", text)
            values = Request(name=record.run.name, documents=(text,))
            return Earlier(run=record.run, values=values, left_out=left_out[1] if left_out else "")
    if not folder.starts:
        raise InputError(f"{location} holds no run; `pilothouse artifacts` lists the runs under a folder")
    raise InputError(
        f"{location} keeps no {VALUES_FILE}, as its run is from an earlier release of Pilothouse or had over 200,000 "
        "bytes of values; give the release's name, or deploy its recipe again"
    )


def new_name(earlier: Run) -> str:
    return f"{re.sub(_STAMP, '', earlier.name)[:26].rstrip('-')}-{time.strftime('%m%d-%H%M%S')}"


def request_for(earlier: Earlier, asked: Request, name: str, render: Callable[[Request], Rendered]) -> Request:
    """Each folder that the run would share with the earlier one gets a sibling, named for the new run and the time."""
    request = dataclasses.replace(asked.over(earlier.values), name=name, site="")
    if masked := [key for key, value in leaves(given_values(request)) if MASK in str(value)]:
        raise InputError(
            f"{masked[0]} was kept with {MASK} in place of a secret; give it again with --set or --set-file, "
            f"or edit a copy of {VALUES_FILE} and deploy it"
        )
    old, suffix = earlier.run, name if re.search(_STAMP, name) else f"{name}-{time.strftime('%m%d-%H%M%S')}"
    for part, key in (
        ("artifacts", "artifacts.folder"),
        ("checkpoint", "training.checkpoint.folder"),
        ("export", "training.export.folder"),
    ):
        was = getattr(old, part).folder
        if was and _shares(old, render(request).run, part):
            request = request.with_values({key: f"{was.rstrip('/')}-{suffix}"})
            if _shares(old, render(request).run, part):
                raise InputError(f"the new run would write to {was} too; give it another folder where that is set")
    run = render(request).run
    if run.artifacts.url and _holds_a_run(run.artifacts.url):
        raise InputError(
            f"{run.artifacts.url} holds a run already, which this one would continue; choose another --name"
        )
    return request


def cautions(earlier: Earlier, again: Request) -> Iterator[str]:
    if earlier.left_out:
        yield f"its secrets were not kept, so give them again if it needs them: {earlier.left_out}"
    was, now = ({*dict(leaves(given_values(each)))} for each in (earlier.values, again))
    if lost := sorted(key for key in was - now if key.endswith("]")):
        count = sum(key.startswith("workload.envs[") for key in was)
        yield f"your list replaces the run's, which had {', '.join(lost)}; to add to it, set workload.envs[{count}]"


def _shares(old: Run, new: Run, part: str) -> bool:
    was, now = getattr(old, part), getattr(new, part)
    return bool(
        was.folder == now.folder and getattr(was, "url", old.artifacts.url) == getattr(now, "url", new.artifacts.url)
    )


def _holds_a_run(url: str) -> bool:
    with contextlib.suppress(PilothouseError):  # the pods may have rights that this machine lacks
        return bool(open_storage(url).children(PODS)[0])
    return False
