"""The shipped local matrix under real torchrun, and the same checks on runs that are made to go wrong."""

import pytest
from matrix_files import by_name, write_matrix

from pilothouse.paths import CHART
from support import ROOT
from support.commands import cli

pytestmark = pytest.mark.timeout(900)
SHIPPED = ROOT / "matrices/local-smoke.yaml"
PLAIN, RESUME = "smoke_tp1_pp1", "smoke_tp1_pp1_resume"
SMOKE = {"recipe": "smoke", "workload.gpus": 1, "training.steps": 8, "training.globalBatchSize": 16}


def verdicts(case):
    return {check["check"]: (check["passed"], check["detail"]) for check in case["checks"]}


@pytest.mark.thorough
def test_the_shipped_matrix_passes_and_its_checks_fail_a_wrong_run(tmp_path):
    out = tmp_path / "good, with spaces"
    result = cli("matrix", "run", SHIPPED, "--local", "--out", out, "--json", "-k", PLAIN, "-k", RESUME)
    cases = by_name(result)
    assert result.code == 0, [case["reason"] for case in cases.values()]
    assert verdicts(cases[RESUME]) == {"resume": (True, "4 losses of steps 5 to 8 match exactly")}
    assert verdicts(cases[PLAIN])["golden"][0]
    rates = [case["tokens_per_s_per_gpu"] for case in result.json]
    assert rates == sorted(rates, reverse=True) and [case["rank"] for case in result.json] == [1, 2]

    # Another seed, and steps that sleep for longer than the good run's took. The resumed run forgets to load, and so
    # repeats every loss. It still reshards as it should.
    launcher = tmp_path / "launcher.sh"
    launcher.write_text(f"""
        if [[ $JOB_IDENTIFIER == *-resume ]]; then
          sed 's/"checkpoint.loadFrom"/""/' "$PILOTHOUSE_RUN_FILE" >'{tmp_path}/run.json'
          export PILOTHOUSE_RUN_FILE='{tmp_path}/run.json'
        fi
        bash '{CHART}/launcher.sh' "$@"
    """)
    wrong = {
        **SMOKE,
        "name": PLAIN,
        "workload.arguments": ["rng.seed=7", f"train.step_delay_s={2 * cases[PLAIN]['step_time_s'] + 0.1:.2f}"],
        "check": {"golden": str(ROOT / "matrices/golden/local-smoke.json"), "tolerance": 0.001},
        "check.throughput": str(out),
        "ckpt_resume": 1,
        "check.reshard": {"gpus": 2, "pp": 2},
    }
    options = ("--local", "--out", tmp_path / "wrong", "--json", "--set-file", f"workload_launcher={launcher}")
    result = cli("matrix", "run", write_matrix(tmp_path, wrong), *options)
    found, runs = verdicts(result.json[0]), result.json[0]["runs"]
    assert result.code == 1 and result.json[0]["completed"]
    assert [run["state"] for run in runs] == ["succeeded"] * 4, result.out
    assert not found["golden"][0] and "do not match within 0.001" in found["golden"][1]
    assert not found["throughput"][0] and "of the stored run" in found["throughput"][1]
    assert not found["resume"][0] and "began at step 1, not 5" in found["resume"][1]
    assert found["reshard"][0]
    assert ["PP2" in cli("report", run["artifacts"]).out for run in runs] == [False, False, False, True]
