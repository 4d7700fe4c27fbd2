"""What a release's JobSets say by themselves.

A release with several stages is a chain: one JobSet for each, in order. Any other is a chain of one, as is a release
from before there were chains, whose one JobSet has a replicated job for each stage.
"""

from collections.abc import Sequence

from pilothouse.clients.kube_kinds import Object, condition, dig, label, name_of
from pilothouse.values.requirements import PodSet, pod_sets
from pilothouse_keeper.objects import RELEASE, annotation, unix
from pilothouse_pod.records.artifact_format import Start
from pilothouse_pod.records.chain import CHAIN
from pilothouse_pod.spec.run import BESIDE_TRAINING


def release_of(jobset: Object) -> str:
    """The name of the run that it is a part of."""
    return (annotation(jobset, CHAIN) and label(jobset, RELEASE)) or name_of(jobset)


def chain_names(jobset: Object) -> list[str]:
    """The names of all the JobSets that its release was installed with, in order."""
    return (annotation(jobset, CHAIN) or name_of(jobset)).split(",")


def in_order(jobsets: Sequence[Object]) -> list[Object]:
    """One release's JobSets. Any that an earlier release of the name has left behind is dropped."""
    latest = max(jobsets, key=lambda jobset: jobset["metadata"]["creationTimestamp"])
    names = chain_names(latest)
    if name_of(latest) not in names:  # a copy of one of ours, under another name
        return [latest]
    return sorted((each for each in jobsets if name_of(each) in names), key=lambda each: names.index(name_of(each)))


def created_at(chain: Sequence[Object]) -> str:
    return str(min(jobset["metadata"]["creationTimestamp"] for jobset in chain))


def main_jobset(chain: Sequence[Object]) -> Object | None:
    """The one with the release's name, which trains. None if it was deleted."""
    return next((jobset for jobset in chain if name_of(jobset) == release_of(jobset)), None)


def has_written(chain: Sequence[Object], start: Start) -> bool:
    """Whether a record is this release's, and not of an earlier one that used the same folder."""
    main = main_jobset(chain)
    if main:  # the pods of every stage record its UID
        return bool(start.jobset_uid == main["metadata"]["uid"])
    return start.started_at >= unix(created_at(chain))


def current_jobset(chain: Sequence[Object]) -> Object:
    """The first that has not completed, or else the last."""
    return next((jobset for jobset in chain if not is_completed(jobset)), chain[-1])


def stages_of(chain: Sequence[Object]) -> list[PodSet]:
    return [stage for jobset in chain for stage in pod_sets(jobset)]


def jobset_of(chain: Sequence[Object], stage: str) -> Object | None:
    return next((jobset for jobset in chain if any(each.name == stage for each in pod_sets(jobset))), None)


def training_stage(chain: Sequence[Object]) -> PodSet:
    """Or the last stage, in a release that does not train."""
    stages = stages_of(chain)
    return next((stage for stage in stages if stage.name not in BESIDE_TRAINING), stages[-1])


def stage_status(jobset: Object, stage: str) -> Object:
    return next((s for s in dig(jobset, "status", "replicatedJobsStatus", default=[]) if s["name"] == stage), {})


def has_succeeded(chain: Sequence[Object], stage: str) -> bool:
    jobset = jobset_of(chain, stage)
    return bool(jobset and (is_completed(jobset) or stage_status(jobset, stage).get("succeeded")))


def has_trained(chain: Sequence[Object]) -> bool:
    stage = training_stage(chain).name
    return stage not in BESIDE_TRAINING and has_succeeded(chain, stage)


def current_stage(jobset: Object) -> PodSet:
    """The JobSet's first stage that has not succeeded, or else its last."""
    stages = pod_sets(jobset)
    return next((stage for stage in stages if not has_succeeded([jobset], stage.name)), stages[-1])


def is_failed(jobset: Object) -> bool:
    return dig(jobset, "status", "terminalState") == "Failed" or bool(condition(jobset, "Failed"))


def is_finished(jobset: Object) -> bool:
    return bool(dig(jobset, "status", "terminalState") or condition(jobset, "Completed") or is_failed(jobset))


def is_completed(jobset: Object) -> bool:
    return is_finished(jobset) and not is_failed(jobset)
