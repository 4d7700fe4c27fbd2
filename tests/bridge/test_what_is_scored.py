"""Benchmark scores from the real Megatron-Bridge and the real lm-eval, against lm-eval run by itself on the export."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from real_bridge import python_path
from tiny_runs import run_of, train, write_inputs

from pilothouse import api
from pilothouse.report.build import report_for
from pilothouse_pod.checkpoints import scored
from pilothouse_pod.records import task_inputs
from support.benchmarks import LM_EVAL_WHEELS, QUESTIONS, write_tasks
from support.made_scores import write_like
from support.small_model import SEEN
from support.trackers import tensorboard
from support.webhooks import Hook

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("scored"))
    write_tasks(folder / "tasks")
    return folder


@pytest.fixture(autouse=True)
def _index(monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(LM_EVAL_WHEELS))


def directly(work, export, tasks, *flags):
    """lm-eval's own command. Its table of results, which comes after it has stored them, needs one more library."""
    library, out = work / "lm-eval", export.with_name(f"{export.name}-direct")
    if not library.exists():
        for wheel in LM_EVAL_WHEELS.glob("*.whl"):
            zipfile.ZipFile(wheel).extractall(library)
        (library / "lxml").mkdir()
        (library / "lxml/etree.py").touch()
    env = os.environ | {"PYTHONPATH": f"{library}:{python_path()}", "HF_HUB_OFFLINE": "1", "HF_HOME": str(out / "home")}
    command = [sys.executable, "-m", "lm_eval", "--model=hf", f"--model_args=pretrained={export}", "--device=cpu"]
    command += ["--include_path=.", f"--tasks={tasks}", f"--output_path={out}", *flags]
    done = subprocess.run(command, env=env, cwd=work / "tasks", capture_output=True, text=True)
    files = list(out.glob("*/results_*.json"))
    assert files, done.stderr[-3000:]
    return json.loads(files[0].read_text())["results"]


def assert_equal(report, step, theirs):
    assert report.scores["choice"][step] == theirs["choice"]["acc_norm,none"]
    assert report.score_errors["choice"][step] == theirs["choice"]["acc_norm_stderr,none"] > 0
    assert report.scores["ending"][step] == theirs["ending"]["perplexity,none"]
    assert report.score_errors["ending"][step] == theirs["ending"]["perplexity_stderr,none"] > 0


def test_a_run_is_scored_at_its_end_and_a_broken_task_costs_nothing_else(work):
    evaluation = {"tasks": ["broken", "choice", "prose"], "taskFolder": str(work / "tasks")}
    more = {"weights": "random", "evaluation": evaluation, "tensorboard": True}
    text = (work / "text.jsonl").read_text()
    (work / "web.jsonl").write_text(text + json.dumps({"text": f"Quiz: {QUESTIONS[5]['question']} ..."}) + "\n")
    more["data"] = {"raw": [str(work / "web.jsonl")], "tokenizer": str(work / "tokenizer")}
    run = run_of(work, "quick", "dense", 2, more=more, values={"checks.export": False})

    report = report_for(str(run.out))
    assert {task: list(steps) for task, steps in report.scores.items()} == {"choice": [2], "prose": [2]}
    copies = {each["task"]: [place["record"] for place in each["places"]] for each in report.contamination}
    assert copies == {"broken": [], "choice": [text.count("\n") + 1], "prose": [text.count("\n") + 1]}
    assert report.contamination[0]["status"] == "not checked"
    theirs = json.loads((run.out / "evaluation/step-2/choice.json").read_text())
    assert theirs["lm_eval_version"] == "0.4.13"
    assert report.scores["choice"][2] == theirs["results"]["choice"]["acc_norm,none"]
    assert report.score_errors == {"choice": {2: theirs["results"]["choice"]["acc_norm_stderr,none"]}}
    assert report.score_metrics["choice"]["metric"] == "acc_norm"  # its first, which lm-eval gives second
    assert report.score_metrics["prose"] == {"metric": "bits_per_byte", "higher_is_better": False}
    (record,) = report.history.evaluations.records
    assert (record.tokens, record.chat) == (2 * 4 * 64, False)
    assert record.scores[0].version == "9d31ea"  # stored data: another digest would split every user's curves
    assert [(each.asked, each.tries) for each in record.unscored] == [("broken", 1)]
    assert "absent.jsonl" in record.unscored[0].reason
    assert report.status == "succeeded"
    shown = tensorboard(run.out / "tensorboard")
    assert dict(shown["."]["lm loss"]) == pytest.approx(report.loss, rel=1e-5)
    assert dict(shown["scores"]["scores/prose"]) == pytest.approx(report.scores["prose"])
    assert {each.task for each in task_inputs.examples(report.run)} == {"choice", "prose"}
    assert not list(run.out.glob("evaluation/**/*.safetensors"))


@pytest.mark.thorough
def test_scores_equal_lm_evals_own_and_follow_a_rollback_and_a_worse_run_raises_one_alert(work):
    evaluation = {"tasks": ["choice", "ending"], "taskFolder": str(work / "tasks"), "every": "1k"}  # 4 steps
    more = {"evaluation": evaluation, "export": {"enabled": True}, "checkpoint": {"keep": 2, "interval": 2}}
    run = run_of(work, "run", "dense", 8, more=more)
    before = report_for(str(run.out))
    assert list(before.scores["ending"]) == [4, 8]  # pruning waited for step 4
    assert_equal(before, 8, directly(work, run.out / "export", "choice,ending"))
    assert "stage export writes" not in (run.out / "evaluation/step-8/log.txt").read_text()
    assert before.scores["ending"][4] != before.scores["ending"][8]

    write_like(work / "better", before.history.evaluations.records, lambda score: score.value / 1000)
    more["checkpoint"] |= {"step": 6}
    more |= {"learningRate": 0.05, "evaluation": evaluation | {"reference": str(work / "better")}}
    with Hook() as hook, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PILOTHOUSE_WEBHOOK_URL", hook.url)
        patch.delenv("PIP_FIND_LINKS")  # lm-eval is in the run's folder
        run_of(work, "run", "dense", 8, more=more)
        again = api.evaluate(run.out)
    after = report_for(str(run.out))
    assert after.scores["ending"][4] == before.scores["ending"][4]
    assert after.scores["ending"][8] != before.scores["ending"][8]
    assert (again.succeeded, again.scores) == (True, after.scores)
    assert hook.kinds.count("behind_reference") == 1
    assert [each["tasks"] for each in after.events if each["kind"] == "behind_reference"] == [["ending"]]


@pytest.mark.thorough
def test_an_edited_task_begins_a_curve_of_its_own_and_the_old_scores_stay(work):
    tasks = write_tasks(work / "edited")
    (tasks / "mark.py").write_text("RIGHT = 1\n\ndef mark(*_):\n    return {'acc': RIGHT}\n")
    (tasks / "crash.yaml").write_text((tasks / "crash.yaml").read_text().replace("leaving.leave", "mark.mark"))
    evaluation = {"tasks": ["choice", "prose", "crash"], "taskFolder": str(tasks)}
    more = {"weights": "random", "evaluation": evaluation, "export": {"enabled": True}}
    run = run_of(work, "editing", "dense", 2, more=more, values={"checks.export": False})
    before = report_for(str(run.out)).scores

    (tasks / "choice.yaml").write_text((tasks / "choice.yaml").read_text().replace("num_fewshot: 1", "num_fewshot: 2"))
    (tasks / "mark.py").write_text((tasks / "mark.py").read_text().replace("= 1", "= 0"))
    (tasks / "prose.yaml").write_text("# the same test\n" + (tasks / "prose.yaml").read_text(), newline="\r\n")
    moved = {"training.evaluation.taskFolder": str(tasks.rename(work / "moved"))}
    after = api.evaluate(run.out, moved).scores
    new = {name.partition("@")[0]: name for name in after if name not in before}
    assert (before.items() < after.items(), sorted(new)) == (True, ["choice", "crash"])
    assert (after["crash"], after[new["crash"]]) == ({2: 1}, {2: 0})
    assert (run.out / f"evaluation/step-2/{new['choice']}.json").exists()

    questions = work / "moved/questions.jsonl"
    questions.write_text(questions.read_text().replace("Ship 3", "Boat 3"))
    assert len(api.evaluate(run.out, moved).scores) == len(after) + 3
    assert len(api.evaluate(run.out, moved).json["steps"][0]["scores"]) == len(after) + 3


@pytest.mark.thorough
def test_an_adapter_of_a_run_without_tasks_is_scored_on_demand_merged_and_in_its_chat_template(work):
    (work / "chat.jsonl").write_text(SEEN)
    training = {"task": "lora", "steps": 2, "learningRate": 0.01, "warmupSteps": 0, "weights": str(work / "dense")}
    training |= {"data": {"chat": [str(work / "chat.jsonl")]}, "sequenceLength": 256, "export": {"merge": True}}
    run = train(work / "adapter", work / "dense", training)
    export = shutil.move(run.out / "export", work / "merged")

    values = {"training.evaluation": {"tasks": ["choise"], "taskFolder": str(work / "tasks")}}
    with pytest.raises(api.InputError, match="choice"):
        api.evaluate(run.out, values)
    assert not scored.records_in(run.out / "evaluation")
    values["training.evaluation"]["tasks"] = ["crash", "choice", "ending", "both"]
    done = api.evaluate(run.out, values, step=2)

    assert not done.succeeded
    assert [each["asked"] for each in done.json["steps"][0]["unscored"]] == ["crash"]
    theirs = directly(work, export, "both", "--apply_chat_template")
    assert_equal(done, 2, theirs)
    (group,) = (each for each in done.json["steps"][0]["scores"] if each["task"] == "both")
    assert (group["higher_is_better"], group["shots"]) == (True, 1)
    assert (done.scores["both"][2], done.score_errors["both"][2]) == (
        theirs["both"]["acc,none"],
        theirs["both"]["acc_stderr,none"],
    )
