"""What `update` checks before it changes a run, beyond what a pod can check for itself."""

import re
from collections.abc import Iterator

from pilothouse.values.rendering import Rendered
from pilothouse_pod.checkpoints import continuity
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import STREAM, Run
from pilothouse_pod.spec.settings import OnResume


def obstacles(before: Rendered, after: Rendered, reached: int | None) -> Iterator[str]:
    """A message for each change that rules out resuming. `reached` is the run's current step, if known."""
    old, new = before.run, after.run
    if not old.checkpoint.folder:
        return
    place, new_place = _place(before, old.checkpoint.folder), _place(after, new.checkpoint.folder)
    if place not in (new_place, _place(after, new.checkpoint.load_from)):
        yield (
            f"the checkpoints are in {place}, and the run would look in {new_place or 'no folder'}; "
            "keep that place, or mount it and name it in training.checkpoint.loadFrom"
        )
    yield from continuity.obstacles(old, new, reached)
    yield from filter(None, [continuity.passed_profile(old.profile, new, reached)])


def layout_obstacle(installed: Run, new: Run) -> str:
    """`installed` is read from the cluster. Its values alone would not show that an earlier release runs it."""
    saves = installed.checkpoint
    if not (saves.folder and needs_reshardable(installed, new)) or saves.reshardable or saves.any_layout:
        return ""
    return (
        f"the layout would change from {installed.layout.label()} to {new.layout.label()}, and the checkpoints of an "
        "earlier release fit only their own; first update any other value, and let the run make a step"
    )


def needs_reshardable(old: Run, new: Run) -> bool:
    """Megatron saves the optimizer as each rank's buffers. As they are, they survive only a change of DP or CP."""
    kept = not _changed(old, new, OnResume.LAYOUT)
    return not (kept or engine_of(old).always_reshardable or old.tuning.fsdp)


def cautions(old: Run, new: Run) -> Iterator[str]:
    """Warnings about changes that allow resuming, but may alter the training or have not been tried."""
    if not old.checkpoint.folder:
        return
    if not engine_of(old).checkpoints:
        yield "whether it saves on SIGTERM, and can resume with these values, is up to your launcher"
        return
    changed = _changed(old, new, OnResume.DATA_ORDER)
    if old.data.order == new.data.order == STREAM:
        if old.global_batch_size != new.global_batch_size:
            yield "a new batch size moves the run along its schedule, which is counted in samples"
    elif changed or (new.steps > old.steps and (new.data.raw or new.data.paths) and engine_of(new).megatron):
        yield (
            f"with a change of {' and '.join(changed or ['training.steps'])}, some data may be repeated or skipped, "
            "and a new batch size also moves the run along its schedule; both are counted in samples"
        )
    if _changed(old, new, OnResume.UNTRIED) or old.image != new.image:
        yield "a resume under another precision, numerics or image has not been tried on a GPU"


def _changed(old: Run, new: Run, rule: OnResume) -> list[str]:
    return [key for key, (was, now) in continuity.compared(old, new, rule).items() if was != now]


def _place(rendered: Rendered, folder: str) -> str:
    """The bucket or claim behind a folder in the pod, so that the same storage compares equal at any mount path."""
    spec = rendered.pod["spec"]
    mounts = [
        each for each in spec["containers"][0]["volumeMounts"] if f"{folder}/".startswith(f"{each['mountPath']}/")
    ]
    if not mounts:
        return folder
    mount = max(mounts, key=lambda each: len(each["mountPath"]))
    volume = next(each for each in spec["volumes"] if each["name"] == mount["name"])
    below = folder.removeprefix(mount["mountPath"]).rstrip("/")
    if claim := volume.get("persistentVolumeClaim"):
        return f"{below or '/'} of the claim {claim['claimName']}"
    if bucket := volume.get("csi", {}).get("volumeAttributes"):
        prefix = re.search("only-dir[=:]/*([^,]*?)/*(?:,|$)", bucket.get("mountOptions", ""))
        return f"gs://{bucket['bucketName']}{'/' + prefix[1] if prefix else ''}{below}"
    return folder
