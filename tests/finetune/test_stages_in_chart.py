from dataclasses import replace
from functools import cache

import pytest

from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import render
from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.engines.stage_commands import data_folder, stage_command, weights_folder
from pilothouse_pod.records import chain
from support.commands import chart, refusal

BRIDGE, NEMO = "llama3-70b-sft", "llama4-maverick-sft"
PRETRAINED = "training.checkpoint.pretrained=/shared/base"


@cache
def rendered(recipe, *sets):
    return chart(*sets, recipe=recipe)


def jobs(recipe, *sets):
    found = [job for jobset in rendered(recipe, *sets).jobsets for job in jobset["spec"]["replicatedJobs"]]
    return {job["name"]: job for job in found}


def pods(*sets):
    return {name: job["template"]["spec"]["template"]["spec"] for name, job in jobs(BRIDGE, *sets).items()}


@pytest.mark.parametrize(
    ("sets", "order"),
    [
        ((), ["import", "data", "train"]),
        ((PRETRAINED,), ["data", "train"]),
        (("training.finetune.prepareData=false",), ["import", "train"]),
        (("training.finetune.train=false",), ["import", "data"]),
        (("training.finetune.train=false", "training.finetune.import=false"), ["data"]),
        (("training.dryRun=true",), ["train"]),
    ],
)
def test_each_stage_waits_for_the_one_before(sets, order):
    whole, is_chain = rendered(BRIDGE, *sets), len(order) > 1
    names = [jobset["metadata"]["name"] for jobset in whole.jobsets]
    assert list(jobs(BRIDGE, *sets)) == order
    assert names == [f"{whole.run.name}-{stage}" for stage in order[:-1]] + [whole.run.name]
    assert len(whole.of_kind("Deployment")) == is_chain
    for jobset in whole.jobsets:
        assert (chain.is_gated(jobset), jobset["spec"].get("suspend", False)) == (is_chain, is_chain)
        assert jobset["metadata"]["annotations"].get(chain.CHAIN) == (",".join(names) if is_chain else None)


def test_only_stages_with_gpus_are_queued_and_bound_to_the_training_nodes():
    sets = ("queue=a4x", "capacity.reservation=mine", "nodeSelector.team=a")
    assert [chain.QUEUE in each["metadata"]["labels"] for each in rendered(BRIDGE, *sets).jobsets] == [
        True,
        False,
        True,
    ]
    found = pods(*sets)
    assert found["import"]["nodeSelector"] == found["train"]["nodeSelector"]
    assert found["data"]["nodeSelector"] == {"team": "a"}
    assert list(found["data"]["affinity"]["nodeAffinity"]) == ["preferredDuringSchedulingIgnoredDuringExecution"]


def test_the_data_stage_goes_only_where_its_image_and_its_disks_are():
    affinity = pods("workload.image=example.com/mine:1", "avoidNodes=bad")["data"]["affinity"]["nodeAffinity"]
    terms = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    values = [[each["values"][0] for each in term["matchExpressions"]] for term in terms]
    assert values == [["bad", "nvidia-gb200"], ["bad", "arm64"]]
    on_disk = pods("volumes.ssdMountPath=/ssd")
    assert on_disk["data"]["nodeSelector"] == on_disk["train"]["nodeSelector"]


def test_the_longest_names_give_every_pod_a_name_of_its_own_that_fits():
    names = set()
    for name in ("n" * 46 + "a", "n" * 46 + "b"):
        for stage in render(replace(request_for(BRIDGE), name=name)).run.stages:
            assert len(f"{stage.jobset}-{stage.name}-0-{stage.nodes - 1}-xxxxx") <= 63
            names.add(stage.jobset)
    assert len(names) == 6


@pytest.mark.parametrize(("recipe", "nodes"), [(BRIDGE, 8), (NEMO, 64)])
def test_stages_share_the_volume_and_the_token_and_only_the_import_adds_a_gpu(recipe, nodes):
    sizes = {}
    for name, job in jobs(recipe, "queue=a4x").items():
        container = job["template"]["spec"]["template"]["spec"]["containers"][0]
        sizes[name] = job["template"]["spec"]["parallelism"], container["resources"]["limits"]["nvidia.com/gpu"]
        assert "/shared" in [mount["mountPath"] for mount in container["volumeMounts"]]
        token = next(entry for entry in container["env"] if entry["name"] == "HF_TOKEN")
        assert token["valueFrom"]["secretKeyRef"]["name"] == "hf-token"
    assert sizes == {"import": (1, 1), "data": (1, 0), "train": (nodes, 4)}


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ("volumes.pvcMounts=null", "/shared/finetune is on no writable bucket or PVC"),
        ("training.finetune.folder=null", "there is no folder for them"),
        ("training.finetune.import=false", "would start from random weights"),
        (f"training.finetune.import=true,{PRETRAINED}", "keep one"),
        (f"training.finetune.train=false,training.finetune.prepareData=false,{PRETRAINED}", "no stage to run"),
        ("training.finetune.source=gs://bucket/model", "names no model"),
        ("training.finetune.source=/elsewhere/model", "on no mount"),
        ("training.microBatchSize=2", "micro batch of 1"),
        ("training.data.tokenizer=/shared/t.model", "SentencePiece"),
        ("training.task=pretrain", "training.finetune.folder is for fine-tuning"),
    ],
)
def test_a_fine_tune_that_cannot_work_is_refused(sets, message):
    assert message in refusal(sets, recipe=BRIDGE)


@pytest.mark.parametrize("source", ["org/model", "hf://org/model", "https://huggingface.co/org/model/"])
def test_another_source_brings_its_own_tokenizer(source):
    run = rendered(BRIDGE, f"training.finetune.source={source}").run
    assert "--source=org/model" in stage_command(run, "import", (), PodFacts()).argv
    assert "--tokenizer=org/model" in stage_command(run, "data", (), PodFacts()).argv
    assert "org/model" in trainer_command(run, (), PodFacts()).hub_repos


@pytest.mark.parametrize(
    ("recipe", "change", "other_weights", "other_data"),
    [
        (BRIDGE, "training.task=lora,training.precision=fp8_cs,training.steps=9", False, False),
        (BRIDGE, "training.model=llama3_8b", True, True),
        (BRIDGE, "training.engine=nemo2", True, True),
        (BRIDGE, "training.finetune.source=org/model", True, True),
        (BRIDGE, "training.sequenceLength=2048", False, True),
        (BRIDGE, "training.parallelism.cp=2", False, True),
        (BRIDGE, "workload.image=nvcr.io/nvidia/nemo:26.08", False, True),
        (NEMO, "workload.arguments={data.seed=1}", False, True),
        (NEMO, "workload.arguments={data.num_workers=1}", False, False),
    ],
)
def test_runs_share_a_folder_exactly_when_its_content_would_match(recipe, change, other_weights, other_data):
    one, other = rendered(recipe).run, rendered(recipe, change).run
    assert (weights_folder(one) != weights_folder(other)) == other_weights
    assert (data_folder(one) != data_folder(other)) == other_data


@pytest.mark.parametrize("recipe", [BRIDGE, NEMO])
def test_training_reads_what_the_stages_write(recipe):
    run = rendered(recipe).run
    training = " ".join(trainer_command(run, (), PodFacts()).argv)
    for stage, folder in (("import", weights_folder(run)), ("data", data_folder(run))):
        assert folder in training
        assert folder in " ".join(stage_command(run, stage, (), PodFacts()).argv)
