"""What a programme's JobSets say by themselves: which waits for which, and which phase is the current one.

Each phase is a run named PROGRAMME-PHASE, with a chain of its own. `siblings` are the JobSets of all phases.
"""

from collections.abc import Mapping, Sequence

from pilothouse.clients.kube_kinds import Object, dig, label, name_of
from pilothouse.status import jobsets
from pilothouse_keeper.objects import annotation
from pilothouse_pod.records.chain import AFTER, PHASE, PROGRAMME, is_gated

Chains = Mapping[str, list[Object]]  # by phase, in order. That of a phase whose JobSets are gone is empty


def chains_of(siblings: Sequence[Object], names: Sequence[str]) -> Chains:
    """Without the list of `names`, each phase comes after those that it waits for."""
    found: dict[str, list[Object]] = {}
    for jobset in siblings:
        found.setdefault(label(jobset, PHASE), []).append(jobset)
    ordered = names or sorted(found, key=lambda name: (len(_ancestors(found[name], siblings)), name))
    return {name: jobsets.in_order(found[name]) if name in found else [] for name in ordered}


def _ancestors(chain: Sequence[Object], siblings: Sequence[Object]) -> set[str]:
    found: set[str] = set()
    while new := {annotation(jobset, AFTER) for jobset in chain} - found - {""}:
        found |= new
        chain = [jobset for jobset in siblings if name_of(jobset) in new]
    return found


def folder_of(jobset: Object, phases_folder: str) -> str:
    """The programme's artifact folder, from that of this JobSet's phase."""
    return phases_folder.removesuffix(f"/phases/{label(jobset, PHASE)}")


def named(name: str, siblings: Sequence[Object]) -> Object | None:
    return next((jobset for jobset in siblings if name_of(jobset) == name), None)


def parent_of(chain: Sequence[Object]) -> str:
    """The phase from whose checkpoint this one starts."""
    main = jobsets.main_jobset(chain)
    return annotation(main, AFTER).removeprefix(f"{label(main, PROGRAMME)}-") if main else ""


def awaited(jobset: Object, siblings: Sequence[Object]) -> str:
    """The JobSet of another phase for which this one still waits."""
    name = annotation(jobset, AFTER) if siblings and is_gated(jobset) else ""
    other = named(name, siblings)
    return "" if other and jobsets.is_completed(other) else name


def obstacle(jobset: Object, siblings: Sequence[Object]) -> str:
    """The JobSet that has failed or is gone, and without which this one cannot complete. It may be this one."""
    pending, seen = [name_of(jobset)], set()
    while pending:
        name = pending.pop()
        found = named(name, siblings)
        if not found or jobsets.is_failed(found):
            return name
        if is_gated(found) and not jobsets.is_finished(found) and name not in seen:
            seen.add(name)
            names = jobsets.chain_names(found)
            pending += filter(None, [annotation(found, AFTER), *names[: names.index(name)][-1:]])
    return ""


def current_phase(chains: Chains) -> str:
    """The one that trains or is next to. If none can go on, the one that failed. At the end, the last."""
    siblings = [jobset for chain in chains.values() for jobset in chain]

    def rank(name: str) -> tuple[int, bool]:
        jobset = jobsets.current_jobset(chains[name])
        if jobsets.is_failed(jobset):
            return 2, False
        if awaited(jobset, siblings) or obstacle(chains[name][-1], siblings):
            return 3, False
        if jobset is jobsets.main_jobset(chains[name]):
            return 0, bool(dig(jobset, "spec", "suspend"))
        return 1, False

    present = [name for name, chain in chains.items() if chain]
    unfinished = [name for name in present if not all(map(jobsets.is_completed, chains[name]))]
    return min(unfinished, key=rank, default=present[-1])
