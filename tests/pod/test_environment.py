"""Who decides NCCL's variables in a pod on a cluster."""

import os
from dataclasses import replace

import pytest

from pilothouse_pod.node import environment
from support.commands import chart
from support.pods import pod_of

CHUNK = "NCCL_P2P_NET_CHUNKSIZE"


@pytest.fixture
def start(tmp_path):
    """The launcher's environment and what was logged, under a plugin whose script sets the chunk size."""
    script = tmp_path / "plugin.sh"
    script.write_text(f"export {CHUNK}=131072 NCCL_CROSS_NIC=0\n")

    def started(*sets, platform="a4x", tuning=None, **container):
        run, said = chart(*sets, recipe="smoke", platform=platform).run, []
        pod = replace(pod_of(), run=run, stage=run.training_stage, scratch=tmp_path)
        container |= {"PATH": os.environ["PATH"], "NCCL_INIT_SCRIPT": str(script)}
        return environment.launcher_env(pod, container, tuning or {}, said.append), "\n".join(said)

    return started


def test_the_images_choice_of_plugin_is_dropped_and_the_users_is_kept(start):
    env, said = start(NCCL_NET_PLUGIN="spcx")
    assert "NCCL_NET_PLUGIN" not in env and "NCCL_NET_PLUGIN=spcx is dropped, as it would displace gIB" in said
    env, said = start("workload.envs[0].name=NCCL_NET_PLUGIN,workload.envs[0].value=mine", NCCL_NET_PLUGIN="mine")
    assert env["NCCL_NET_PLUGIN"] == "mine" and "dropped" not in said


@pytest.mark.parametrize(
    ("platform", "value", "line"),
    [
        ("a4x", "2097152", f"{CHUNK}=2097152 replaces the network plugin's 131072"),
        ("a4", "131072", f"the network plugin's {CHUNK}=131072 replaces 2097152"),
    ],
)
def test_tuning_beats_the_script_where_the_published_run_had_it_so(start, platform, value, line):
    env, said = start(platform=platform, tuning={CHUNK: "2097152"}, NCCL_CROSS_NIC="1")
    assert env[CHUNK] == value and line in said
    assert "the network plugin's NCCL_CROSS_NIC=0 replaces 1" in said


def test_on_a3_mega_the_images_nccl_comes_before_the_plugins(start, tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "IMAGE_NCCL", str(tmp_path / "libnccl.so.2"))
    assert "warning: the image has no" in start(platform="a3mega")[1]
    (tmp_path / "libnccl.so.2").touch()
    env, _ = start(platform="a3mega", tuning={"NCCL_NVLS_ENABLE": "0"})
    first, *rest = env["LD_LIBRARY_PATH"].split(":")
    assert (os.listdir(first), rest) == (["libnccl.so.2"], ["/usr/local/nccl-plugin/lib64", "/usr/local/nvidia/lib64"])
    assert env["NCCL_NVLS_ENABLE"] == "1"


def test_part_of_a_node_looks_for_no_network(start):
    env, _ = start("training.engine=custom,workload_launcher=ls", "workload.gpus=2", NCCL_NET_PLUGIN="spcx")
    assert (env["NCCL_NET_PLUGIN"], env["NCCL_MNNVL_ENABLE"]) == ("none", "0")
    assert "gib" not in env["LD_LIBRARY_PATH"]
