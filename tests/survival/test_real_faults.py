"""One smoke run meets a fault in each of its attempts, and must end as an undisturbed run does."""

import re

import pytest

from pilothouse.report.build import report_for
from support.commands import cli
from support.faults import CAUSES, Saboteur, survivable
from support.launchers import run_request

STEPS = 26
FAULTS = [("kill-rank", 1, 0), ("sigterm-all", 0, 0), ("kill-in-save", 0, 0), ("freeze-rank", 1, 0), ("kill-pod", 0, 0)]
RANKS = {"workload.gpus": 2, "workload.gpusPerNode": 1}  # each start imports torch; the soak has two to a pod
pytestmark = [pytest.mark.timeout(900), pytest.mark.thorough]


@pytest.fixture(scope="module")
def battered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("battered")
    # Four faults count as restarts, so this also shows that the fifth, an eviction, does not.
    request = survivable(STEPS, folder / "checkpoints", **RANKS, **{"workload.max_workload_restarts": 4})
    return run_request(request, folder / "out", Saboteur(FAULTS))


def test_it_ends_with_the_losses_of_an_undisturbed_run(battered, tmp_path):
    assert battered.outcome.succeeded, battered.outcome.reason
    alone = {"workload.gpus": 1, "training.parallelism.pp": 1, "training.checkpoint.interval": STEPS}
    request = survivable(STEPS, tmp_path / "checkpoints", **alone, **{"workload.arguments": []})
    calm = run_request(request, tmp_path / "out")
    expected = report_for(str(calm.out)).to_json()["loss"]
    assert len(expected) == STEPS
    assert report_for(str(battered.out)).to_json()["loss"] == pytest.approx(expected, abs=1e-6)


def test_every_attempt_is_in_the_artifacts_and_resumes(battered):
    assert [len(pods) for pods in battered.attempts] == [2] * (len(FAULTS) + 1)
    for attempt in range(1, len(FAULTS) + 1):
        assert "successfully loaded checkpoint" in battered.log(0, attempt)


@pytest.mark.parametrize("attempt", range(len(FAULTS)), ids=[fault for fault, _, _ in FAULTS])
def test_the_surviving_pods_agree_on_the_cause(battered, attempt):
    fault = FAULTS[attempt][0]
    for index in [1] if fault == "kill-pod" else [0, 1]:
        ended = battered.record("exit.json", index, attempt)
        assert (ended["failure"] or {}).get("cause") == CAUSES[fault]
        assert ended["code"] == (143 if fault == "sigterm-all" else 1)


def test_sigterm_finishes_the_step_and_saves_it(battered):
    last_step = battered.record("summary.json", 1, attempt=1)["last_step"]
    assert f"resuming from step {last_step} " in battered.log(0, attempt=2)


def test_a_save_that_was_cut_off_is_cleared_away_and_an_earlier_one_is_loaded(battered):
    """It is deleted or set aside, depending on how far it got before the kill."""
    cut_off = int(re.findall(r"saving checkpoint at iteration +(\d+)", battered.log(0, attempt=2))[-1])
    log = battered.log(0, attempt=3)
    assert re.search(rf"(removed|moved) \S*iter_{cut_off:07}", log)
    assert 0 < int(re.search(r"resuming from step (\d+)", log)[1]) < cut_off


def test_a_hang_leaves_every_ranks_stack(battered):
    stacks = {path.name: path.read_text() for pod in battered.attempts[3] for path in pod.glob("files/stacks/*")}
    assert sorted(stacks) == [f"rank-{rank}.txt" for rank in range(2)]
    assert all("train.py" in text for text in stacks.values())
    groups = cli("stacks", battered.out, "--json").json
    assert sorted(rank for group in groups for rank in group["ranks"] if "train.py" in str(group["frames"])) == [0, 1]


def test_no_process_is_left(battered):
    assert battered.leftovers == []
