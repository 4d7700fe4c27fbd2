"""The pod's network: A3 Mega's plugin and daemon, DNS, and runs of part of a node."""

import json

import pytest
import yaml

from support.commands import chart, refusal

TCPXO = "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpxo/"


def mega(*sets):
    return chart(*sets, recipe="llama3-70b-bf16", platform="a3mega")


def mounted(pod, container):
    """Each mount's path, and the node's folder behind it."""
    volumes = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod["spec"]["volumes"]}
    return {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}


def env_of(container):
    return {entry["name"]: entry.get("value") for entry in container["env"]}


def test_a3_mega_installs_the_plugin_and_then_waits_for_its_daemon():
    pod = mega().pod
    (installer, daemon), trainer = pod["spec"]["initContainers"], pod["spec"]["containers"][0]
    assert pod["spec"]["nodeSelector"]["cloud.google.com/gke-accelerator"] == "nvidia-h100-mega-80gb"
    assert installer["image"] == f"{TCPXO}nccl-plugin-gpudirecttcpx-dev:v1.0.15"
    assert (daemon["image"], daemon["restartPolicy"]) == (f"{TCPXO}tcpgpudmarxd-dev:v1.0.21", "Always")
    assert daemon["startupProbe"]["exec"]["command"][-1] == env_of(daemon)["HEALTH_CHECK_LOG_FILE"]
    assert mounted(pod, daemon) == {
        "/usr/local/nvidia": "/home/kubernetes/bin/nvidia",
        "/hostsysfs": "/sys",
        "/hostprocsysfs": "/proc/sys",
    }
    env, mounts = env_of(trainer), mounted(pod, trainer)
    assert mounts[env["NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY"]] == "/dev/aperture_devices"
    assert "/usr/local/nccl-plugin" in mounts and env["NCCL_LIB_DIR"] == "/usr/local/nccl-plugin/lib64"
    assert env["NCCL_INIT_SCRIPT"] == f"{env['NCCL_LIB_DIR']}/nccl-env-profile.sh"
    assert "/gib" not in json.dumps(pod)


def test_off_the_host_network_the_daemon_is_given_its_devices_and_no_privilege():
    pod = mega().pod
    annotations = pod["metadata"]["annotations"]
    networks = [entry["network"] for entry in json.loads(annotations["networking.gke.io/interfaces"])]
    assert networks == ["default", *(f"vpc{number}" for number in range(1, 9))]
    devices = [entry["path"] for entry in yaml.safe_load(annotations["devices.gke.io/container.tcpxo-daemon"])]
    assert {"/dev/nvidia7", "/dev/nvidiactl", "/dev/dmabuf_import_helper"} < set(devices)
    assert "privileged" not in json.dumps(pod) and "hostNetwork" not in pod["spec"]


def test_on_the_host_network_the_daemon_and_the_trainer_are_privileged():
    pod = mega("network.mode=host").pod
    both = pod["spec"]["initContainers"][1], pod["spec"]["containers"][0]
    assert pod["spec"]["hostNetwork"] and all(container["securityContext"]["privileged"] for container in both)
    assert not [key for key in pod["metadata"]["annotations"] if key.startswith(("devices.", "networking."))]


def test_an_older_pair_with_its_build_type_or_the_nodes_own_plugin():
    sets = ("network.pluginVersion=v1.0.7", "network.daemonVersion=1.0.13_1", "network.ncclBuildType=223")
    installer, daemon = mega(*sets).pod["spec"]["initContainers"]
    assert installer["image"].endswith(":v1.0.7") and "--nccl-buildtype=223;" in installer["command"][-1]
    assert daemon["image"] == f"{TCPXO}tcpgpudmarxd-dev:v1.0.13_1"
    spec = mega("network.pluginVersion=none").pod["spec"]
    assert [container["name"] for container in spec["initContainers"]] == ["tcpxo-daemon"]
    assert env_of(spec["containers"][0])["NCCL_LIB_DIR"] == "/usr/local/nvidia/lib64"


@pytest.mark.parametrize(
    ("version", "probed"), [("v1.0.8", False), ("v1.0.09", False), ("v1.0.10", False), ("v1.0.11", True)]
)
def test_a_daemon_too_old_to_answer_the_probe_is_waited_for(version, probed):
    spec = mega("network.pluginVersion=v1.0.9-1", f"network.daemonVersion={version}").pod["spec"]
    installer, daemon = spec["initContainers"]
    assert installer["image"] == f"{TCPXO}nccl-plugin-gpudirecttcpx-dev:v1.0.9-1"
    assert ("/run/health-check" in daemon["startupProbe"]["exec"]["command"]) == probed
    assert daemon["startupProbe"].get("initialDelaySeconds") == (None if probed else 30)


def test_an_image_that_needs_a_newer_nccl_than_the_plugins_uses_its_own():
    assert mega().run.network.image_nccl and not chart().run.network.image_nccl
    forced = mega("network.nccl=plugin").run
    assert not forced.network.image_nccl and "older NCCL" in " ".join(forced.notices)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("network.pluginVersion=v1.0.7", "set both network.pluginVersion and network.daemonVersion"),
        ("network.daemonVersion=v1.0.13", "releases them in pairs"),
        ("network.mode=dra", "does not exist on a3mega; use multinic or host"),
        ("volumes.mounts={/x:/dev/aperture_devices}", "the chart"),
        ("network.dnsConfig.nameservers=kube-dns", "one to three IP addresses"),
        ("network.dnsConfig.nameservers=10.0.0.256", "one to three IP addresses"),
        ("network.dnsConfig.nameservers={10.0.0.1,10.0.0.2,10.0.0.3,10.0.0.4}", "one to three IP addresses"),
    ],
)
def test_what_cannot_work_is_refused(setting, message):
    assert message in refusal(setting, recipe="llama3-70b-bf16", platform="a3mega")


@pytest.mark.parametrize(
    ("setting", "warned"),
    [("platform=a3mega", True), ("platform=a3ultra", False), ("training.moe.dispatcher=alltoall", False)],
)
def test_a_dispatcher_that_needs_rdma_gets_a_notice_where_there_is_none(setting, warned):
    run = chart("platform=a3mega", "training.model=qwen3_30b_a3b", "training.precision=bf16", setting).run
    assert ("hybridep dispatcher needs RDMA" in " ".join(run.notices)) == warned


def test_h100_still_means_a3_ultra_and_points_to_a3_mega():
    run = chart("platform=h100", "training.model=llama3_70b", "training.precision=bf16", "workload.gpus=64").run
    assert run.platform.name == "a3ultra" and "platform=a3mega" in " ".join(run.notices)


def test_a_nameserver_replaces_the_clusters_and_keeps_its_search_domains():
    spec = chart("network.dnsConfig.nameservers=10.0.0.9").pod["spec"]
    assert (spec["dnsPolicy"], spec["dnsConfig"]["nameservers"]) == ("None", ["10.0.0.9"])
    assert spec["dnsConfig"]["searches"] == ["default.svc.cluster.local", "svc.cluster.local", "cluster.local"]
    spec = chart(values={"network.dnsConfig.options": [{"name": "ndots", "value": 2}]}).pod["spec"]
    assert spec["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert spec["dnsConfig"] == {"options": [{"name": "ndots", "value": "2"}]}


def test_a_run_of_part_of_a_node_can_share_it():
    small = chart("workload.gpus=2", "training.engine=custom,workload_launcher=ls")
    assert not {"hostNetwork", "initContainers", "resourceClaims"} & small.pod["spec"].keys()
    assert not small.of_kind("ComputeDomain") and "privileged" not in json.dumps(small.pod)
    asked = chart("workload.gpus=2", "training.engine=custom,workload_launcher=ls", "network.mode=host")
    assert asked.pod["spec"]["hostNetwork"] and "cannot share its node" in " ".join(asked.run.notices)


@pytest.mark.parametrize(
    ("setting", "attributes", "notice"),
    [
        ("workload.gpus=8", {"hostNetworkPodKSA"}, "service account default"),
        ("volumes.gcsPodIdentity=false", {"skipCSIBucketAccessCheck"}, ""),
        ("workload.gpus=4096", {"hostNetworkPodKSA", "skipCSIBucketAccessCheck"}, "1,000 of the run's 1024 pods"),
        ("volumes.gcsAttributes.disableMetrics=true", {"hostNetworkPodKSA", "disableMetrics"}, ""),
    ],
)
def test_how_the_artifact_bucket_is_reached(setting, attributes, notice):
    rendered = chart("training.engine=custom,workload_launcher=ls", "workload.gpus=8", "artifacts.bucket=logs", setting)
    (given,) = [volume["csi"]["volumeAttributes"] for volume in rendered.pod["spec"]["volumes"] if "csi" in volume]
    assert {key for key, value in given.items() if value == "true"} == attributes
    assert notice in " ".join(rendered.run.notices)
