"""What the cluster or the trainer would accept and then hang on, or drop. Layout rules are in tests/planning."""

import pytest

from support.commands import chart, cli, refusal

SLICE = r"tasSettings.topologyRequest.kueue\.x-k8s\.io/podset-"
TRAIN = "training.mode=train training.data.allowMock=true"


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ("workload.gpus=130", "workload.gpus=130 does not fill 4-GPU nodes; use 128 or 132"),
        ("workload.gpus=100", "does not divide workload.gpus=100; use 64 or 128 GPUs"),
        ("workload.gpus=0", "workload.gpus takes a whole number from 1"),
        ("workload.gpus=many", "workload.gpus takes a whole number from 1"),
        ("workload.gpusPerNode=8", "must take all 4 GPUs"),
        ("workload.gpu=8", "did you mean workload.gpus?"),
        ("training.global_batch_size=8", "did you mean training.globalBatchSize?"),
        ("gpus=8", "did you mean workload.gpus?"),
        ("volumes.gcsMounts[0].bucket=a", "did you mean"),
        ("workload.max_workload_restarts=-1", "a whole number from 0"),
        ("platform=a3high", "use one of a3mega, a3ultra, a4, a4x"),
        ("training.model=llama5", "use one of deepseek_v2, deepseek_v3"),
        ("training.precision=fp8", "use bf16, fp8_mx"),
        ("platform=a3ultra", "The nearest that exist: training.precision=fp8_cs; training.precision=bf16; platform="),
        ("training.variant=v9", "training.variant=v2; training.variant=v1"),
        ("training.model=gpt3_175b", "try another training.engine"),
        (f"{SLICE}slice-size=12", "does not divide the 64 pods"),
        (f"{SLICE}slice-size=32", "more than the 18 nodes of a rack"),
        (f"{SLICE}required-topology=cloud.google.com/gce-topology-subblock", "cannot all be in one subblock"),
        (f"{SLICE}required-topology=a {SLICE}preferred-topology=b", "Kueue takes only one"),
        ("tasSettings.topologyRequest.slice=2", "no Kueue annotation"),
        ("priority=high", "there is no queue"),
        ("queue=A4X", "queue takes a Kubernetes name"),
        ("targetNodes={a,b}", "leaves 2 usable nodes and the run needs 64"),
        ("workload.timeLimit=soon", "is not a duration"),
        ("workload.timeLimit=30:00", "is not a duration"),
        ("workload.envs[0].value=/logs", "has a value and no name"),
        ("workload.envs[0].name=NNODES workload.envs[0].value=2", "which the chart derives"),
        ("workload.envs[0].name=A=B workload.envs[0].value=2", "is not a variable name"),
        ("workload.envs[0].name=ARTIFACT_DIR workload.envs[0].value=gs://logs", "use artifacts.bucket"),
        ("workload.envs[0].name=ARTIFACT_DIR workload.envs[0].value=/", "below a mount"),
        ("workload.envs[0].name=ARTIFACT_DIR workload.envs[0].value=/a artifacts.bucket=logs", "keep one"),
        ("artifacts.bucket=s3://logs", "is not a bucket"),
        ("artifacts.bucket=logs/../x", "has .. or a comma"),
        ("volumes.gcsMounts[0].bucketName=logs", "has no mountPath"),
        ("volumes.mounts={a:/x,b:/x/}", "already used by volumes.mounts[0]"),
        ("volumes.mounts={What}", "is not SOURCE:/PATH"),
        ("platform=a4x-max network.mode=multinic", "use dra or host"),
        ("network.mode=dra network.hostNetwork=true", "contradicts"),
        ("network.gibVersion=a/gpudirect-gib/nccl-plugin-gib:v1.1.0", "built for another CPU"),
        ("network.ncclTunerConfig=a4", "an absolute path or auto"),
        ("workload_launcher=launcher.sh", "use --set-file"),
        ("training.engine=custom", "add --set-file workload_launcher"),
        ("training.engine=smoke training.fsdp=true", "does not support training.fsdp"),
        ("training.engine=smoke training.precision=fp8_mx", "fp32 or bf16"),
        ("training.engine=smoke workload.arguments={a.b=1}", "has no setting a.b"),
        ("training.sharp=true", "SHARP does not exist on GKE"),
        ("training.moe.overlap=true", "has no experts"),
        ("training.recompute.layers=2 training.recompute.modules=mlp", "not both"),
        ("training.recompute.modules=attention", "the choices are core_attn"),
        ("training.cudaGraphScope=mlp", "CUDA graphs are off"),
        ("training.warmupSteps=50", "must be below training.steps=50"),
        ("training.profile.nsys=true training.steps=3", "does not fit in 3 steps"),
        ("training.profile.nsys=true training.profile.ranks=256", "ranks run from 0 to 255"),
        ("training.profile.nsys=true training.profile.pytorch=true", "cannot run together"),
        ("training.profile.startStep=3", "no profiler is on"),
        (
            "training.profile.nsys=true volumes.mounts={pvc:/c} training.checkpoint.loadFrom=/c/iter_0000020",
            "before 20",
        ),
        ("training.wandb.project=p", "there is no key"),
        ("training.wandb.name=n", "has no project"),
        ("training.checkpoint.keep=5", "nothing is saved"),
        ("training.checkpoint.loadFrom=/old", "which is on no mount"),
        ("training.data.paths={/data/x}", "which is on no mount"),
        ("training.mode=train artifacts.bucket=logs", "would learn from mock data"),
        ("training.data.paths={0.5} artifacts.bucket=logs", "weights and no path"),
        ("training.learningRate=1e-5 training.minLearningRate=1e-3", "is above training.learningRate"),
        (r"workload.resources.requests.nvidia\.com/gpu=2", "use workload.gpus"),
        ("training.data.tokenizer=a/b workload.arguments={tokenizer.vocab_size=1}", "keep one of the two"),
        ("artifacts.bucket=logs workload.arguments[0]=checkpoint.save=/artifacts/${NNODES}", "write the rest out"),
        (f"{TRAIN} artifacts.bucket=logs workload.arguments={{checkpoint.load=null}}", "would begin at step 0"),
        (TRAIN, "needs durable checkpoint storage"),
        (f"{TRAIN} volumes.ssdMountPath=/ssd training.checkpoint.folder=/ssd/c", "/ssd/c is on no writable"),
        (f"{TRAIN} volumes.mounts={{pvc:/c:ro}} training.checkpoint.folder=/c", "/c is on no writable"),
        (f"{TRAIN} artifacts.bucket=logs training.checkpoint.keep=1", "keep at least 2"),
        (f"{TRAIN} artifacts.bucket=logs training.cudaGraphs=full_iteration", "cannot hold train mode's NaN checks"),
    ],
)
def test_refused(sets, message):
    assert message in refusal(*sets.split())


@pytest.mark.parametrize(("gpus", "longest"), [(256, 43), (4096, 41)])
def test_a_name_too_long_for_its_pods_is_refused(gpus, longest):
    assert cli("render", "--gpus", gpus, "--name", "x" * longest).code == 0
    result = cli("render", "--gpus", gpus, "--name", "x" * (longest + 1))
    assert (result.code, result.out) == (2, "")
    assert f"at most {longest} fit" in result.err


@pytest.mark.parametrize("name", ["1st", "a.b"])
def test_a_name_that_helm_accepts_and_jobset_does_not_is_refused(name):
    assert "cannot name a JobSet" in cli("render", "--name", name).err


def test_a_launcher_too_large_for_a_config_map_is_refused():
    assert "a ConfigMap holds 1 MiB" in refusal(values={"workload_launcher": "#" * 1_000_001})


def test_all_problems_come_at_once():
    assert refusal("workload.timeLimit=soon", "workload.gpusPerNode=2", "priority=high").startswith("3 problems:")
    assert refusal("training.sharp=true", "training.tokens=many", "training.warmupSteps=99").startswith("3 problems:")


def test_the_layout_checks_can_be_turned_off():
    assert "does not fill" in chart("workload.gpus=130", "checks.layout=false").run.problems[0]


@pytest.mark.parametrize(
    ("setting", "notice"),
    [
        ("network.gibVersion=v1.1.0", "older NCCL"),
        ("workload.image=nvcr.io/nvidia/nemo:25.09", "may reject them"),
        ("training.entrypoint=/mine/run_script.py", "must be in the image"),
    ],
)
def test_what_may_not_work_gets_a_notice(setting, notice):
    assert notice in " ".join(chart(setting).run.notices)
