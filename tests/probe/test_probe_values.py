"""The probe in the chart, and what an agent reads of its node."""

import pytest

from pilothouse_pod.node.check import CheckContext
from pilothouse_pod.probe import agent
from pilothouse_pod.spec.run import Platform
from support.commands import chart, cli, refusal
from support.pods import pod_of

TRAIN = ("training.mode=train", "training.data.allowMock=true", "artifacts.bucket=logs")


@pytest.mark.parametrize(
    ("sets", "on"),
    [
        ((), False),
        (("checks.probe=true",), True),
        (TRAIN, True),
        ((*TRAIN, "checks.probe=false"), False),
        ((*TRAIN, "embedded=true"), False),
    ],
)
def test_the_probe_is_on_by_default_only_in_train_mode_on_a_cluster(sets, on):
    probe = chart(*sets).run.probe
    assert (probe.enabled, probe.pass_mark) == (on, 160 * on)


def test_the_probe_engine_lies_over_a_runs_values_and_takes_any_number_of_nodes():
    rendered = chart("training.engine=probe", "workload.gpus=140", "queue=q", recipe="own-finetune")
    run = rendered.run
    assert [stage.name for stage in run.stages] == ["workload"] and not (run.checkpoint.folder or run.slice_size)
    assert any("trains nothing" in notice for notice in run.notices)
    job = rendered.jobset["spec"]["replicatedJobs"][0]["template"]["spec"]
    assert job["backoffLimitPerIndex"] == 0 and "backoffLimit" not in job


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        (("checks.probe=true", "probe.burnIn=1h"), "would delay every attempt"),
        (("training.engine=probe", "probe.burnIn=long"), "not a duration"),
        (("training.engine=smoke", "resilience.stragglerReport=5m"), "a feature of Megatron-Bridge"),
        (("training.profile.nsys=true", "resilience.stragglerReport=5m"), "CUPTI"),
    ],
)
def test_refusals(sets, words):
    assert words in refusal(*sets)


def test_the_probe_has_no_trainer_command():
    result = cli("command", "probe")
    assert result.code == 2 and "no trainer" in result.err


@pytest.mark.parametrize(
    ("uuid", "rack"), [("b6c3d0a2-1f4e", "b6c3d0a2-1f4e.32766"), ("00000000-0000", ""), ("N/A", "")]
)
def test_the_rack_is_the_clique_that_nvidia_smi_shows(tmp_path, uuid, rack):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho '    Fabric\n        CliqueId     : 32766\n        ClusterUUID  : {uuid}'\n")
    program.chmod(0o755)
    pod = pod_of()
    object.__setattr__(
        pod.run, "platform", Platform(name="a4x", gpu="", gpu_name="", gpus_per_node=4, nodes_per_rack=18)
    )
    assert agent._rack(CheckContext(pod, None, print, {"PATH": str(tmp_path)})) == rack
