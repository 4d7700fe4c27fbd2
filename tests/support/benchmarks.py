"""Small task files for lm-eval, as a user would write them."""

import json

import yaml

from support import ROOT

LM_EVAL_WHEELS = ROOT / ".tools/wheels/lm-eval"
QUESTIONS = [
    {
        "question": f"Ship {n} waits at berth {n * 7 % 11}. The tide is",
        "choices": ["high", "low", "out"],
        "answer": n % 3,
    }
    for n in range(12)
]


def task(name, output_type, metrics, file="questions.jsonl", **more):
    return {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": file}},
        "test_split": "test",
        "output_type": output_type,
        "doc_to_text": "question",
        "metric_list": [{"metric": metric} for metric in metrics],
    } | more


def write_tasks(folder):
    """choice, ending, prose, the nested group `both` of the first two, `broken` with no data, `crash` that exits."""
    folder.mkdir()
    (folder / "questions.jsonl").write_text("".join(json.dumps(each) + "\n" for each in QUESTIONS))
    choice = {"doc_to_choice": "choices", "doc_to_target": "answer"}
    tasks = [
        task("choice", "multiple_choice", ["acc_norm", "acc"], **choice, num_fewshot=1, fewshot_split="test"),
        task("ending", "loglikelihood", ["perplexity", "acc"], doc_to_target=" the"),
        task("prose", "loglikelihood_rolling", ["bits_per_byte"], doc_to_text="", doc_to_target="question"),
        task("broken", "multiple_choice", ["acc"], "absent.jsonl", **choice),
        {"group": "both", "task": ["inner", "other"], "aggregate_metric_list": [{"metric": "acc"}]},
        {"group": "inner", "task": ["choice"], "aggregate_metric_list": [{"metric": "acc"}]},
        {"group": "other", "task": ["ending"], "aggregate_metric_list": [{"metric": "acc"}]},
    ]
    for each in tasks:
        (folder / f"{each.get('group') or each['task']}.yaml").write_text(yaml.safe_dump(each))
    (folder / "leaving.py").write_text("import os\n\ndef leave(*_):\n    os._exit(9)\n")
    crash = yaml.safe_dump(task("crash", "multiple_choice", ["acc"], **choice))
    (folder / "crash.yaml").write_text(f"{crash}process_results: !function leaving.leave\n")
    return folder
