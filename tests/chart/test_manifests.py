import json
import subprocess

import pytest
import yaml

from pilothouse.paths import CHART
from pilothouse.values.recipes import all_recipes, request_for
from pilothouse.values.rendering import Rendered, render, render_all
from pilothouse_pod.spec.recipe import yaml_lines
from support.apiserver import ApiError
from support.commands import chart, manifests

SLICE = "kueue.x-k8s.io/podset-slice-size"
EVERYTHING = {
    "queue": "a4x",
    "priority": "high",
    "artifacts.bucket": "gs://my_logs.example.com/team/",
    "volumes.gcsMounts": [
        {"bucketName": "gs://my_logs.example.com/data", "mountPath": "/data", "readOnly": True},
        {"bucketName": 12345678, "mountPath": "/with space", "mountOptions": "implicit-dirs,file-mode=644"},
    ],
    "volumes.pvcMounts": [{"claimName": "a.b", "mountPath": "/pvc"}],
    "volumes.mounts": ["/var/x:/x:ro", "claim:/y", "gs://other/z:/z"],
    "volumes.ssdMountPath": "/ssd",
    "workload.timeLimit": "04:00:00",
    "workload.hfToken": "secret",
    "workload.imagePullSecrets": "ngc",
    "workload.serviceAccountName": "trainer",
    "workload.resources": {"requests": {"memory": "100Gi"}},
    "workload.envs": [{"name": "TEXT", "value": 'a: "b"\n---\n{{ c }}'}, {"name": "EMPTY", "value": ""}],
    "workload_config": "x: 1",
    "dwsSettings.maxRunDurationSeconds": 1000000,
    "targetNodepools": ["pool"],
    "avoidNodes": "bad-1,bad-2",
    "nodeSelector": {"spot": True},
    "tolerations": [{"key": "team", "operator": "Exists"}],
}


def test_the_defaults_are_the_headline_run():
    rendered = chart()
    run, spec = rendered.run, rendered.pod["spec"]
    assert (run.model.name, run.precision, run.gpus, run.global_batch_size) == ("llama31_405b", "fp8_mx", 256, 1536)
    assert run.layout.label() == "TP4 PP16 VP8"
    assert spec["containers"][0]["image"] == "nvcr.io/nvidia/nemo:26.06.01"
    assert spec["initContainers"][0]["image"].endswith("/nccl-plugin-gib-arm64:v1.1.2")
    assert spec["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 4}
    domain = rendered.of_kind("ComputeDomain")[0]["spec"]
    assert domain["numNodes"] == 64
    assert spec["resourceClaims"][0]["resourceClaimTemplateName"] == domain["channel"]["resourceClaimTemplate"]["name"]
    assert {"nvidia.com/gpu", "kubernetes.io/arch"} <= {toleration["key"] for toleration in spec["tolerations"]}
    assert "suspend" not in rendered.jobset["spec"]
    assert "activeDeadlineSeconds" not in json.dumps(rendered.jobset)
    assert chart(recipe="llama31-405b-fp8mx").jobset == rendered.jobset


@pytest.mark.usefixtures("whole_chart")
def test_rendering_twice_gives_the_same_bytes():
    assert chart(values=EVERYTHING).text == chart(values=EVERYTHING).text


@pytest.mark.usefixtures("whole_chart")
def test_helm_3_renders_what_helm_4_does(tmp_path):
    request = request_for(None).with_values(EVERYTHING)
    (tmp_path / "values.json").write_text(request.documents[-1])
    command = ["helm3", "template", request.name, CHART, "-f", tmp_path / "values.json"]
    both = Rendered(subprocess.check_output(command, text=True)), render(request)
    assert Rendered(manifests(both[0])).objects == Rendered(manifests(both[1])).objects
    kept = [json.loads(yaml.safe_load(each.source("configmap-values.yaml"))["data"]["values.json"]) for each in both]
    assert [*yaml_lines(kept[0])] == [*yaml_lines(kept[1])]  # they differ in which nulls they keep


@pytest.mark.parametrize("recipe", all_recipes(), ids=lambda recipe: f"{recipe.platform}/{recipe.name}")
def test_every_recipe_passes_the_api_server(apiserver, recipe):
    request = request_for(recipe.name, recipe.platform).with_values({"queue": "q", "artifacts.bucket": "logs"})
    for rendered in render_all(request):
        assert rendered.run.platform.name == recipe.platform
        apiserver.validate(rendered)


@pytest.mark.usefixtures("whole_chart")
@pytest.mark.parametrize("engine", ["bridge", "nemo2", "smoke"])
def test_the_runtime_of_each_engine_passes_the_api_server(apiserver, engine):
    rendered = chart(f"training.engine={engine}")
    assert f"pilothouse_pod/engines/{engine}/" in rendered.source("jobset.yaml")
    apiserver.validate(rendered)


def test_the_api_server_check_can_fail(apiserver):
    rendered = Rendered(chart().text.replace("name: scratch", "name: no_dns_label"))
    with pytest.raises(ApiError, match="no_dns_label"):
        apiserver.validate(rendered)


@pytest.mark.usefixtures("whole_chart")
def test_every_option_together_passes_the_api_server(apiserver):
    rendered = chart(values=EVERYTHING)
    apiserver.validate(rendered)
    metadata, spec = rendered.jobset["metadata"], rendered.pod["spec"]
    assert metadata["labels"]["kueue.x-k8s.io/queue-name"] == "a4x"
    assert metadata["labels"]["kueue.x-k8s.io/priority-class"] == "high"
    assert metadata["labels"]["kueue.x-k8s.io/max-exec-time-seconds"] == "14400"
    assert metadata["annotations"]["provreq.kueue.x-k8s.io/maxRunDurationSeconds"] == "1000000"
    assert rendered.run.artifacts.url == "gs://my_logs.example.com/team/llama31-405b-fp8mx"
    assert {"name": "TEXT", "value": 'a: "b"\n---\n{{ c }}'} in spec["containers"][0]["env"]
    assert spec["nodeSelector"] == {"cloud.google.com/gke-accelerator": "nvidia-gb200", "spot": "true"}
    (term,) = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert [(e["operator"], e["values"]) for e in term["matchExpressions"]] == [
        ("In", ["pool"]),
        ("NotIn", ["bad-1", "bad-2"]),
    ]
    buckets = {volume["name"]: volume["csi"]["volumeAttributes"] for volume in spec["volumes"] if "csi" in volume}
    assert buckets["gcs-0"]["bucketName"] == buckets["gcs-artifacts"]["bucketName"] == "my_logs.example.com"
    assert buckets["gcs-0"]["mountOptions"] == "only-dir=data,implicit-dirs"
    assert buckets["gcs-1"] == {
        "bucketName": "12345678",
        "mountOptions": "implicit-dirs,file-mode=644",
        "hostNetworkPodKSA": "true",
    }
    assert "metadata-cache:ttl-secs:0" in buckets["gcs-artifacts"]["mountOptions"]


@pytest.mark.parametrize(
    ("platform", "mode", "nics"),
    [(p, m, n) for p, n in (("a3ultra", 8), ("a4", 8), ("a4x", 4)) for m in ("host", "multinic", "dra")]
    + [("a4x-max", "dra", 8), ("a4x-max", "host", 8)],
)
def test_network_modes(apiserver, platform, mode, nics):
    rendered = chart(f"network.mode={mode}", "artifacts.bucket=logs", recipe="smoke", platform=platform)
    apiserver.validate(rendered)
    spec, annotations = rendered.pod["spec"], rendered.pod["metadata"]["annotations"]
    assert spec.get("hostNetwork", False) == ("hostNetworkPodKSA" in json.dumps(spec)) == (mode == "host")
    assert len(json.loads(annotations.get("networking.gke.io/interfaces", "[]"))) == (nics + 2) * (mode == "multinic")
    claims = [claim["spec"]["spec"]["devices"]["requests"][0] for claim in rendered.of_kind("ResourceClaimTemplate")]
    assert [claim["exactly"]["count"] for claim in claims] == [nics] * (mode == "dra")
    assert bool(rendered.of_kind("ComputeDomain")) == platform.startswith("a4x")


@pytest.mark.parametrize(("nodes", "size"), [(1, 1), (2, 2), (18, 18), (19, 1), (24, 12), (32, 16), (36, 18), (64, 16)])
def test_slices_are_the_largest_divisor_that_fits_a_rack(nodes, size):
    assert chart(f"workload.gpus={4 * nodes}", recipe="smoke").pod["metadata"]["annotations"][SLICE] == str(size)


def test_slices_keep_expert_groups_whole():
    assert chart("training.model=qwen3_235b_a22b", "training.parallelism.pp=1", "workload.gpus=288").run.slice_size == 8


def test_fewer_gpus_than_a_node_holds_is_one_pod():
    rendered = chart("workload.gpus=2", recipe="smoke")
    assert (rendered.run.nodes, rendered.pod["spec"]["containers"][0]["resources"]["limits"]) == (
        1,
        {"nvidia.com/gpu": 2},
    )


def test_any_namespace_works():
    text = subprocess.check_output(["helm", "template", "x", CHART, "-n", "team-1"], text=True)
    assert {document["metadata"]["namespace"] for document in Rendered(text).objects} == {"team-1"}
    assert "x-workload-0-0.x.team-1.svc.cluster.local" in text


@pytest.mark.parametrize(
    ("key", "typed", "clean"),
    [
        ("platform", "GB200", "a4x"),
        ("platform", "A4X_Max", "a4x-max"),
        ("training.precision", "FP8-MX", "fp8_mx"),
        ("training.precision", "mxfp8", "fp8_mx"),
        ("training.model", "Llama-3.1-405B", "llama31_405b"),
        ("workload.gpus", "128", 128),
        ("training.steps", 1e6, 1000000),
        ("training.learningRate", "1e-4", 0.0001),
        ("training.parallelism.vp", "None", 1),
        ("artifacts.bucket", "gs://logs/", "logs"),
        ("workload.timeLimit", "04:00:00", 14400),
        ("workload.timeLimit", "4h", 14400),
        ("workload.timeLimit", "1d 2h 30min", "1-02:30:00"),
        ("network.gibVersion", "v1.1.2", None),
        ("workload_launcher", "\ufeffecho a\r\necho b\r\n", "echo a\necho b\n"),
    ],
)
def test_a_value_as_people_type_it_renders_like_the_clean_one(key, typed, clean):
    one, other = chart(values={key: typed}), chart(values={key: clean})
    assert (one.run, one.jobset) == (other.run, other.jobset)


def test_large_numbers_are_not_printed_in_exponent_form():
    values = {"training.steps": 10**6, "workload.timeLimit": 10**7, "workload.max_workload_restarts": 10**6}
    rendered = chart(values=values | {"workload.arguments": [10**6], "workload.envs": [{"name": "A", "value": 10**6}]})
    assert "e+0" not in rendered.source("jobset.yaml") + rendered.source("configmap-run.yaml")


def test_an_empty_section_is_like_an_absent_one():
    sections = [
        key for key, value in yaml.safe_load((CHART / "values.yaml").read_text()).items() if type(value) is dict
    ]
    assert chart(values=dict.fromkeys(sections)).run == chart().run
