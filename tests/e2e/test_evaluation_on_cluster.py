"""Benchmarks of a tiny model on Megatron-Bridge, on a real cluster with JobSet and Kueue. `make e2e` runs these."""

import json
import os
import time

import pytest
import yaml
from e2e_rig import DEPLOY, FAULTS, KUBECONFIG, Run, Site, until
from test_chain import Chain, flag, helm

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube_kinds import condition, dig, label
from pilothouse.paths import CHART
from pilothouse.status.jobsets import is_completed
from pilothouse.status.scoring import read_job

POOL = os.environ.get("PILOTHOUSE_TEST_POOL", "")
NODE_POOL = "cloud.google.com/gke-nodepool"
pytestmark = [
    pytest.mark.skipif(not (KUBECONFIG and FAULTS), reason="needs a cluster whose nodes it may kill: run `make e2e`"),
    pytest.mark.timeout(7200),
]

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2, "hidden_size": 64}
CONFIG |= {"intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 256, "max_position_embeddings": 128}
# The test cannot reach the bucket, so a pod writes the tokenizer, the text and the task there.
INPUTS = """cd "$ARTIFACT_DIR"; mkdir -p tasks
cat >tasks/harbour.yaml <<END
task: harbour
dataset_path: json
dataset_kwargs: {data_files: {test: $PWD/tasks/questions.jsonl}}
test_split: test
output_type: multiple_choice
process_docs: !function faults.before_scoring
doc_to_text: q
doc_to_choice: choices
doc_to_target: 0
metric_list: [{metric: acc}]
END
cat >tasks/faults.py <<'END'
import os, time

def before_scoring(examples):
    mark = os.environ["ARTIFACT_DIR"] + "/has-failed"
    if os.environ["PILOTHOUSE_STAGE"] == "evaluate" and "E2E_FAULTS" in os.environ:
        if not os.path.exists(mark):
            open(mark, "w").close()
            raise RuntimeError("the first try fails")
        while not os.path.exists(os.environ["ARTIFACT_DIR"] + "/has-restarted"):
            time.sleep(1)
    return examples
END
python3 - <<'END'
import json
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

words = ["<end>", "<unknown>", "berth", "is", "clear", "today", *map(str, range(250))]
tokens = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unknown>"))
tokens.pre_tokenizer = pre_tokenizers.Whitespace()
PreTrainedTokenizerFast(tokenizer_object=tokens, eos_token="<end>", unk_token="<unknown>").save_pretrained("tokenizer")
with open("text.jsonl", "w") as text, open("tasks/questions.jsonl", "w") as questions:
    text.writelines(json.dumps({"text": f"berth {n % 250} is clear today"}) + "\\n" for n in range(4000))
    questions.writelines(json.dumps({"q": f"berth {n} is", "choices": ["clear", "berth"]}) + "\\n" for n in range(8))
END
"""
WAITS_FOR_A_FAULT = """import os, time
from megatron.bridge.training.callbacks import Callback

class Slow(Callback):
    def on_train_step_end(self, context):
        if int(os.environ["PILOTHOUSE_RESTART_ATTEMPT"]):
            open(os.environ["ARTIFACT_DIR"] + "/has-restarted", "w").close()
        elif context.state.train_state.step > 21:
            time.sleep(60)

callbacks = [Slow()]
"""


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    site, folder = Site(), tmp_path_factory.mktemp("inputs")
    with site.cleanup:
        name = f"e2e-inputs-{int(time.time()) % 10**6}"
        (folder / "inputs.sh").write_text(INPUTS)
        site.cleanup.callback(site.delete, name)
        sets = ("--set=training.engine=custom,workload.gpus=1", "--set-file", f"workload_launcher={folder}/inputs.sh")
        made = site.cli("deploy", "--name", name, *DEPLOY, *sets, "--wait")
        assert made.code == 0, made.err
    inputs = f"/artifacts/{name}"
    training = {"mode": "train", "modelConfig": json.dumps(CONFIG), "globalBatchSize": 4, "sequenceLength": 64}
    training |= {"steps": 40, "learningRate": 0.003, "parallelism": {"tp": 1}, "validation": {"interval": 0}}
    training["data"] = {"raw": [f"{inputs}/text.jsonl"], "tokenizer": f"{inputs}/tokenizer"}
    training["checkpoint"] = {"interval": 20, "keepEvery": 20, "async": False}
    training["evaluation"] = {"tasks": ["harbour"], "taskFolder": f"{inputs}/tasks"}
    site_values = {"platform": flag("--platform"), "queue": flag("--queue"), "artifacts": {"bucket": flag("--bucket")}}
    workload = {"gpus": 1, "arguments": ["dataset.num_workers=0", "dataset.persistent_workers=false"]}
    return site_values | {"training": training, "workload": workload, "checks": {"probe": False}}


class Evaluated(Run):
    """From plain Helm. Of DEPLOY it takes the values files."""

    def __init__(self, site, name, folder, values):
        self.site, self.name = site, f"e2e-{name}-{int(time.time()) % 10**6}"
        (folder / "values.yaml").write_text(yaml.safe_dump(values))
        files = [*(DEPLOY[at + 1] for at, word in enumerate(DEPLOY) if word == "-f"), folder / "values.yaml"]
        site.cleanup.callback(site.cli, "delete", self.name, "--yes", "--wait")
        installed = helm("install", self.name, CHART, *(f"--values={file}" for file in files))
        assert installed.returncode == 0, installed.stderr

    def until_scoring_is(self, *states):
        """Returns what `status` says of each phase."""

        def reached():
            status = self.status()
            assert status["phase"] != "failed", status["sentence"]
            return tuple(each["state"] for each in status["evaluation"]) == states and status["evaluation"]

        return until(reached, f"the scoring to be {states}", every_s=5)

    def live_pods(self):
        found = self.site.cluster.items(kinds.POD, labels="app.kubernetes.io/component!=controller")
        own = [pod for pod in found if label(pod, "app.kubernetes.io/instance").startswith(self.name)]
        return [pod for pod in own if dig(pod, "status", "phase") in ("Pending", "Running")]


@pytest.mark.skipif(not POOL, reason="needs POOL, a pool of GPU nodes apart from the run's")
def test_a_failing_evaluation_leaves_the_run_alone_and_a_node_is_swapped_during_the_next(site, values, tmp_path):
    pools = {label(node, NODE_POOL) for node in site.cluster.items(kinds.NODE)} - {POOL, ""}
    values = values | {"targetNodepools": sorted(pools), "evaluator": {"nodePool": POOL}}
    values["training"] = values["training"] | {"plugin": WAITS_FOR_A_FAULT}
    values["workload"] = values["workload"] | {"envs": [{"name": "E2E_FAULTS", "value": "1"}]}
    run = Evaluated(site, "scored", tmp_path, values)
    (failed,) = run.until_scoring_is("retrying")
    assert (failed["due"], "the first try fails" in failed["problem"]) == ([20], True)
    assert "the first try fails" in site.cli("logs", run.name, "--stage", "evaluate").out
    assert (run.status()["phase"], run.status()["restarts"]) == ("running", 0)

    until(lambda: dig(read_job(site.cluster, run.name)[1], "status", "phase") == "Running", "the second try")
    scorer, node = read_job(site.cluster, run.name)[1], run.nodes()[0]
    admitted = condition(Chain.workload(run), "Admitted")
    assert label(site.node(scorer["spec"]["nodeName"]), NODE_POOL) == POOL
    print(site.cli("status", run.name).out)
    site.break_node("kill", node)
    run.until(lambda: run.nodes().get(0, node) != node, "the swap")
    assert condition(Chain.workload(run), "Admitted") == admitted
    assert read_job(site.cluster, run.name)[1]["metadata"]["uid"] == scorer["metadata"]["uid"]

    (done,) = run.until_scoring_is("done")
    assert (done["step"], done["scores"], run.status()["succeeded"]) == (40, {"harbour": 1.0}, True)
    assert site.quarantined() - site.quarantined_before <= {node}
    until(lambda: not run.live_pods(), "the pod that lists to go")
    site.delete(run.name)
    until(lambda: not read_job(site.cluster, run.name)[0], "the Job to go with its release")


def test_by_default_each_phase_is_scored_when_all_have_ended_and_then_on_demand(values, tmp_path):
    site = Site()
    with site.cleanup:
        training = values["training"] | {"steps": 20, "schedule": "wsd", "export": {"enabled": False}}
        phases = [{"name": "main"}, {"name": "anneal", "training": {"decay": 1}}]
        run = Evaluated(site, "later", tmp_path, values | {"training": training, "phases": phases})
        until(lambda: is_completed(site.cluster.get(kinds.JOBSET, f"{run.name}-main")), "the first phase's end")
        assert site.cli("evaluate", f"{run.name}-main").code == 2  # which could take the second phase's nodes
        until(lambda: read_job(site.cluster, f"{run.name}-main")[0], "the first Job")
        assert is_completed(site.cluster.get(kinds.JOBSET, f"{run.name}-anneal"))
        assert [list(each["scores"]) for each in run.until_scoring_is("done", "done")] == [["harbour"]] * 2

        again = site.cli("evaluate", f"{run.name}-main", "--step", "20", "--wait")
        assert again.code == 0, again.err
